import { defineCommand } from '../command.ts';
import { complete } from '../completion.ts';
import { print } from '../output.ts';

export default defineCommand({
  flags: {},
  args: [{ name: 'WORD', repeated: true }],
  async run({ args, program }) {
    for (const word of await complete(program, args)) await print(word);
  },
});
