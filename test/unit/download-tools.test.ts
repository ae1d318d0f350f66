// A script named curl stands in for the release servers.
import assert from 'node:assert/strict';
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { fileURLToPath } from 'node:url';

const script = (name) => fileURLToPath(new URL(`../../scripts/${name}`, import.meta.url));
const CURL = `#!/bin/sh
set -e
cd "$(dirname "$0")"
while [ "$1" != --output ]; do shift; done
case $3 in
  *sha256*|*checksums*) cp sums "$2"; exit ;;
  *gz) tar -czf "$2" $(cat members) ;;
  *) cp program "$2" ;;
esac
sha256sum "$2" >sums
[ -z "$CORRUPT" ] || echo >>"$2"`;
const ARCH = process.arch === 'x64' ? 'amd64' : process.arch;
const MEMBERS = `linux-${ARCH}/helm coredns grpcurl`;

function download(t, programs, env = {}) {
  const folder = mkdtempSync(join(tmpdir(), 'holdfast-download-'));
  t.after(() => rmSync(folder, { recursive: true }));
  writeFileSync(join(folder, 'curl'), CURL, { mode: 0o755 });
  writeFileSync(join(folder, 'program'), '#!/bin/sh\necho works');
  writeFileSync(join(folder, 'members'), MEMBERS);
  for (const member of MEMBERS.split(' '))
    execFileSync('install', ['-D', '-m644', 'program', member], { cwd: folder });
  const bin = join(folder, 'bin');
  const result = spawnSync('sh', [script('download-tools.sh'), bin, ...programs], {
    env: { PATH: `${folder}:${process.env.PATH}`, ...env },
    encoding: 'utf8',
  });
  return { ...result, bin };
}

test('every program that setup.sh asks for is downloaded and unpacked', (t) => {
  const [, tools] = /^TOOLS='(.*?)'/ms.exec(readFileSync(script('setup.sh'), 'utf8'));
  const programs = tools.split(/\s+/).map((tool) => tool.split(':')[0]);
  const { status, stderr, bin } = download(t, programs);
  assert.equal(status, 0, stderr);
  assert.deepEqual(readdirSync(bin).sort(), programs.sort());
  for (const name of programs) assert.equal(`${execFileSync(join(bin, name))}`, 'works\n');
});

test('a download with the wrong checksum is not installed', (t) => {
  const { status, stderr, bin } = download(t, ['kubectl'], { CORRUPT: '1' });
  assert.equal(status, 1);
  assert.match(stderr, /checksum of .*kubectl/);
  assert.deepEqual(readdirSync(bin), []);
});
