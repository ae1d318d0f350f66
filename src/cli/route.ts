import { type CommandEntry, GLOBAL_FLAGS } from './command.ts';

export interface Route {
  /** The words that name a command, or the start of one. */
  readonly words: readonly string[];
  /** Undefined if the words are not a whole name. */
  readonly entry: CommandEntry | undefined;
  readonly rest: readonly string[];
}

/** Picks the command's name out of the arguments, stepping over flags that come before it. */
export function route(commands: readonly CommandEntry[], argv: readonly string[]): Route {
  const words: string[] = [];
  const rest: string[] = [];
  const pending = [...argv];

  for (let word = pending.shift(); word !== undefined; word = pending.shift()) {
    if (word.startsWith('-')) {
      rest.push(word, ...pending.splice(0, takesNextWord(word) ? 1 : 0));
    } else if (word === 'help') {
      rest.push('--help');
    } else {
      words.push(word);
      const entry = commands.find(({ name }) => name === words.join(' '));
      if (entry || commandsUnder(commands, words).length === 0) {
        return { words, entry, rest: [...rest, ...pending] };
      }
    }
  }
  return { words, entry: undefined, rest };
}

/** The listed commands whose names begin with these words. */
export function commandsUnder(
  commands: readonly CommandEntry[],
  words: readonly string[],
): CommandEntry[] {
  return commands.filter(
    ({ name, hidden }) => !hidden && words.every((word, i) => name.split(' ')[i] === word),
  );
}

function takesNextWord(word: string): boolean {
  return Object.entries(GLOBAL_FLAGS).some(
    ([name, flag]) => word.replaceAll('_', '-') === `--${name}` && !flag.type.implied,
  );
}
