import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { ApiRequest } from '../../../src/kube/api/client.ts';
import { EVENT_BURST, EventSender, REPEAT_AFTER_MS } from '../../../src/kube/api/events.ts';
import { sourceParts } from './fixtures.ts';
import { ManualClock } from './manual-clock.ts';

function sender(failures = 0) {
  const clock = new ManualClock();
  const notes: string[] = [];
  const request = async ({ body }: ApiRequest) => {
    if (failures-- > 0) throw new Error('connection refused');
    notes.push((body as { note: string }).note);
  };
  const context = { ...sourceParts(), clock, nodeName: 'a' };
  const events = new EventSender({ request }, context, new AbortController().signal);
  const report = (note: string) => events.report({ type: 'Warning', reason: 'Test', note });
  return { clock, notes, report };
}

test('a repeated Event is sent once in half an hour', async () => {
  const { clock, notes, report } = sender();
  for (const wait of [0, REPEAT_AFTER_MS - 1, 1, 0]) {
    report('same');
    await clock.advance(wait);
  }
  assert.deepEqual(notes, ['same', 'same']);
});

test('a flood is sent slowly, and what exceeds the queue is dropped', async () => {
  const { clock, notes, report } = sender();
  for (let i = 0; i < 10_000; i++) report(String(i));
  await clock.advance(0);
  assert.equal(notes.length, EVENT_BURST);
  await clock.advance(3_600_000);
  assert.equal(notes.length, 100);
});

test('an Event outlasts a short outage, and a long note is cut between characters', async () => {
  const { clock, notes, report } = sender(2);
  report(`a${'😀'.repeat(1000)}`);
  await clock.advance(60_000);
  assert.deepEqual(notes, [`a${'😀'.repeat(255)}`]);
});
