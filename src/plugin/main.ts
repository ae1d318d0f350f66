#!/usr/bin/env node
// The kubectl plugin. It is bundled into one CommonJS file, which Node runs under any name.
import { start } from '../cli/start.ts';
import { PLUGIN } from './commands.ts';

void start(PLUGIN);
