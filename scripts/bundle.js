// Bundles the `holdfast` command. Finding and reading its modules one by one would take longer than
// all the rest of its start. What it imports on demand stays in files of its own.
import { rmSync } from 'node:fs';
import { build } from 'esbuild';

// Importing one of Node's modules loads all that it offers, such as a WebSocket client with `http`.
const requireBuiltins = {
  name: 'require-builtins',
  setup({ onResolve, onLoad }) {
    onResolve({ filter: /^node:/ }, ({ path }) => ({ path, namespace: 'builtin' }));
    onLoad({ filter: /./, namespace: 'builtin' }, ({ path }) => ({
      contents: `module.exports = process.getBuiltinModule(${JSON.stringify(path)});`,
    }));
  },
};

const outdir = 'dist/bundle';
rmSync(outdir, { recursive: true, force: true });
await build({
  entryPoints: { holdfast: 'src/cli/main.ts', 'read-child': 'src/kube/manifests/read-child.ts' },
  outdir,
  plugins: [requireBuiltins],
  bundle: true,
  splitting: true,
  platform: 'node',
  target: 'node20',
  format: 'esm',
  // V8 keeps the source in memory. Names stay, for stack traces.
  minifyWhitespace: true,
  lineLimit: 200,
  // Some dependencies are CommonJS.
  banner: {
    js: "const require = process.getBuiltinModule('module').createRequire(import.meta.url);",
  },
  logLevel: 'warning',
});
