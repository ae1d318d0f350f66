#!/usr/bin/env node
import { HOLDFAST } from './commands.ts';
import { start } from './start.ts';

await start(HOLDFAST);
