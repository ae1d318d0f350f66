import { wrongValue } from '../../config/flags.ts';
import { HoldfastError } from '../../errors.ts';
import { defineCommand } from '../command.ts';
import { print } from '../output.ts';

// Each script hands the words typed so far to `holdfast __complete`, and falls back on file names.
const SCRIPTS = new Map([
  [
    'bash',
    `_holdfast() {
  mapfile -t COMPREPLY < <(holdfast __complete -- "\${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _holdfast holdfast`,
  ],
  [
    'zsh',
    `_holdfast() {
  compset -P '*='
  compadd -- \${(f)"$(holdfast __complete -- "\${(@)words[2,CURRENT]}" 2>/dev/null)"} || _files
}
compdef _holdfast holdfast`,
  ],
]);

export default defineCommand({
  flags: {},
  args: [{ name: 'SHELL', choices: [...SCRIPTS.keys()] }],
  details: 'Example:\n  source <(holdfast completion bash)',
  async run({ args: [shell = ''] }) {
    const script = SCRIPTS.get(shell);
    if (!script) throw new HoldfastError('usage', wrongValue('SHELL', shell, 'bash or zsh'));
    await print(script);
  },
});
