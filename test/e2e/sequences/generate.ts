// Random sequences of steps. Any step can follow any other, so a sequence shrinks by losing steps.
import fc from 'fast-check';

export type Party = 'client' | 'backend';

export type Action =
  /** So many packets of the handshake. After a close, the port is used again. */
  | { kind: 'open'; packets: number }
  /** `fragments` is the order of three, such as `'201'`. */
  | { kind: 'send'; from: Party; bytes: number; fragments: string | undefined }
  | { kind: 'repeat'; back: number }
  | { kind: 'reorder'; from: Party }
  | { kind: 'close'; from: Party; half: boolean }
  | { kind: 'reset'; from: Party }
  /** The client loses its state, and connects again from the same port. */
  | { kind: 'restart' }
  /** A segment that neither end sent, `offset` from the right sequence number. */
  | { kind: 'stray'; from: Party; flags: string; offset: number; rightAck: boolean }
  | { kind: 'error'; from: Party; tooBig: boolean }
  | { kind: 'change backend' };

/** A client has two conversations from one port, with two Services that share their backend. */
export type Step = Action & { conversation: 0 | 1 };

export interface Sequence {
  readonly protocol: 'TCP' | 'UDP';
  readonly family: 'IPv4' | 'IPv6';
  /** A pod dials a ClusterIP. An outsider dials a NodePort, and is masqueraded. */
  readonly client: 'pod' | 'outsider';
  readonly backend: 'local' | 'remote';
  /** Some are just short of wrapping around. */
  readonly firstNumber: number;
  readonly steps: readonly Step[];
}

const oneOf = fc.constantFrom;
const from = oneOf('client', 'backend');
const kind = (name, fields = {}) => fc.record({ kind: fc.constant(name), ...fields });
const weighted = (...choices) =>
  fc.oneof(...choices.map(([weight, arbitrary]) => ({ weight, arbitrary })));

const whole = kind('send', { from, bytes: oneOf(1, 100, 1200), fragments: fc.constant(undefined) });
const fragments = oneOf('012', '021', '102', '120', '201', '210');
const fragmented = kind('send', { from, bytes: fc.constant(3000), fragments });
const error = kind('error', { from, tooBig: fc.boolean() });
const change = kind('change backend');
const stray = kind('stray', {
  from,
  flags: oneOf('SYN', 'SYN ACK', 'ACK', 'FIN ACK', 'RST', 'RST ACK'),
  offset: oneOf(500_000, -500_000, 2 ** 30, -(2 ** 30)),
  rightAck: fc.boolean(),
});

const ACTIONS = {
  TCP: weighted(
    [3, kind('open', { packets: oneOf(1, 2, 3) })],
    [5, whole],
    [1, fragmented],
    [2, kind('repeat', { back: oneOf(1, 2, 3, 4) })],
    [1, kind('reorder', { from })],
    [2, kind('close', { from, half: fc.boolean() })],
    [1, kind('reset', { from })],
    [1, kind('restart')],
    [6, stray],
    [1, error],
    [2, change],
  ),
  UDP: weighted([5, whole], [3, fragmented], [2, error], [1, change]),
};

/** Each one makes all sequences wait for both proxies. */
const MOST_CHANGES = 2;

function limitChanges(steps) {
  let changes = 0;
  return steps.filter((step) => step.kind !== 'change backend' || ++changes <= MOST_CHANGES);
}

function sequencesOf(protocol) {
  const step = fc
    .tuple(ACTIONS[protocol], oneOf(0, 0, 0, 0, 1))
    .map(([action, conversation]) => ({ ...action, conversation }));
  return fc.record({
    protocol: fc.constant(protocol),
    family: oneOf('IPv4', 'IPv6'),
    client: oneOf('pod', 'outsider'),
    backend: oneOf('local', 'remote'),
    firstNumber: oneOf(1000, 2 ** 31 - 50, 2 ** 32 - 50),
    steps: fc.array(step, { minLength: 6, maxLength: 16, size: 'max' }).map(limitChanges),
  });
}

export function generate(seed: number, count: number): Sequence[] {
  const sequences = weighted([3, sequencesOf('TCP')], [1, sequencesOf('UDP')]);
  return fc.sample(fc.noBias(sequences), { seed, numRuns: count });
}
