import type { Flags } from '../../config/flags.ts';
import { type CommandEntry, defineCommand, GLOBAL_FLAGS } from '../command.ts';
import { print } from '../output.ts';
import { commandsUnder, route } from '../route.ts';

export default defineCommand({
  flags: {},
  args: [{ name: 'WORD', repeated: true }],
  async run({ args, commands }) {
    // bash makes a word of the `=` in `--flag=value`, and zsh does not.
    const typed = args.flatMap((word) => (word.startsWith('--') ? word.split('=') : [word]));
    const partial = typed.pop()?.replace(/^=$/, '') ?? '';
    const before = typed.filter((word) => word !== '=');
    for (const word of new Set(await candidates(commands, before, partial))) {
      if (word.startsWith(partial)) await print(word);
    }
  },
});

async function candidates(
  commands: readonly CommandEntry[],
  before: readonly string[],
  partial: string,
): Promise<readonly string[]> {
  const { words, entry, rest } = route(commands, before);
  const command = (await entry?.load())?.default;
  const flags: Flags = { ...command?.flags, ...GLOBAL_FLAGS };
  const awaitedBy = (word = ''): readonly string[] | undefined => {
    const type = word.startsWith('--') ? flags[word.slice(2)]?.type : undefined;
    return type && !type.implied ? (type.choices ?? []) : undefined;
  };

  const values = awaitedBy(before.at(-1));
  if (values) return values;
  if (partial.startsWith('-')) {
    return Object.entries(flags).flatMap(([name, { hidden }]) => (hidden ? [] : [`--${name}`]));
  }
  if (!command) {
    return commandsUnder(commands, words).flatMap(
      ({ name }) => name.split(' ')[words.length] ?? [],
    );
  }
  const args = rest.filter((word, i) => !word.startsWith('-') && !awaitedBy(rest[i - 1]));
  return command.args?.[args.length]?.choices ?? [];
}
