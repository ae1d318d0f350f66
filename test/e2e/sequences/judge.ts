// Compares what the two nodes delivered, and shrinks a sequence on which they differ.
import { YOUNG_BYTES } from '../../../src/datapath/maps/layout.gen.ts';
import type { Sequence } from './generate.ts';
import type { Delivery } from './lane.ts';
import { CHANGE, type Move } from './moves.ts';
import type { Stage, Turn } from './stage.ts';

export interface Verdict {
  /** How many packets were compared. */
  readonly compared: number;
  /** The turns up to the first on which BPF NAT did wrong. */
  readonly fault?: readonly Turn[];
}

export interface Fault {
  readonly sequence: Sequence;
  readonly turns: readonly Turn[];
}

const textOf = (deliveries: readonly Delivery[]) =>
  deliveries.map(({ text }) => text).join('; ') || 'nothing arrives';

/** The fast path cannot undo what it has shown to conntrack in a segment that is reassembled. */
function differsByOldAck(...both: (readonly Delivery[])[]): boolean {
  const [[bpf, old], [kernel, real]] = both.map((each) => {
    const text = textOf(each);
    return [text.replace(/ack \d+/, ''), Number(/ack (\d+)/.exec(text)?.[1])];
  });
  return bpf === kernel && (real - old) >>> 0 <= YOUNG_BYTES;
}

/**
 * A genuine packet must fare exactly as it does through the kernel's NAT. A stray one need not, as
 * its receiver will ignore it; but it must not go astray, or draw an answer from the node.
 */
export function judge(turns: readonly Turn[]): Verdict {
  let compared = 0;
  let [present, removed] = ['backend A', 'backend B'];
  for (const [index, turn] of turns.entries()) {
    if (turn === CHANGE) {
      [present, removed] = [removed, present];
      continue;
    }
    const { move, bpf, kernel } = turn;
    const isPassedOn = ({ to, fits }: Delivery) => fits && to !== move.from;
    // Conntrack has been fooled, and is no guide to the rest.
    if (!move.isStray && !kernel.some(isPassedOn)) break;
    // It sends a SYN to a removed backend if an old entry has the tuple, which is not to be copied.
    const goesTo = (backend: string, all: readonly Delivery[]) => textOf(all).startsWith(backend);
    if (move.flags === 'SYN' && goesTo(removed, kernel) && goesTo(present, bpf)) break;
    compared++;
    const isRight = move.isStray
      ? bpf.every((each) => isPassedOn(each) || kernel.some(({ text }) => text === each.text))
      : textOf(bpf) === textOf(kernel) || (move.fragments && differsByOldAck(bpf, kernel));
    if (!isRight) return { compared, fault: turns.slice(0, index + 1) };
  }
  return { compared };
}

export async function faultsIn(stage: Stage, sequences: readonly Sequence[]) {
  const verdicts = (await stage.play(sequences)).map(judge);
  return {
    compared: verdicts.reduce((sum, { compared }) => sum + compared, 0),
    faults: verdicts.flatMap(({ fault }, index): Fault | [] =>
      fault ? { sequence: sequences[index], turns: fault } : [],
    ),
  };
}

/** Takes steps away for as long as the sequence still fails. All candidates play at once. */
export async function shrink(stage: Stage, faults: readonly Fault[]): Promise<Fault[]> {
  const smallest = [];
  for (let open = faults; open.length > 0;) {
    const candidates = open.map(({ sequence }) => shorterThan(sequence));
    const failing = (await faultsIn(stage, candidates.flat())).faults;
    open = open.flatMap((fault, index) => {
      const shorter = failing.find(({ sequence }) => candidates[index].includes(sequence));
      if (!shorter) smallest.push(fault);
      return shorter ?? [];
    });
  }
  return smallest;
}

/** The shortest first. */
function shorterThan(sequence: Sequence): Sequence[] {
  const { steps } = sequence;
  const without = (start, count) => steps.filter((_, at) => at < start || at >= start + count);
  const sizes = [8, 4, 2, 1].filter((size) => size < steps.length);
  return sizes.flatMap((size) =>
    steps
      .map((_, start) => start)
      .filter((start) => start % size === 0)
      .map((start) => ({ ...sequence, steps: without(start, size) })),
  );
}

export function describe({ sequence, turns }: Fault): string {
  const { protocol, family, client, backend } = sequence;
  const lines = turns.map((turn) => {
    if (turn === CHANGE) return '  the Services change backend';
    const [bpf, kernel] = [textOf(turn.bpf), textOf(turn.kernel)];
    const sent = `  ${describeMove(turn.move)}`;
    return bpf === kernel ? sent : `${sent}\n      kernel:  ${kernel}\n      BPF NAT: ${bpf}`;
  });
  const heading = `${protocol} over ${family}, from the ${client} to a ${backend} backend`;
  return [heading, ...lines, `  FUZZ_REPLAY='${JSON.stringify(sequence)}'`].join('\n');
}

function describeMove(move: Move): string {
  const { conversation, from, isStray, flags, sequence, acknowledged, bytes, fragments } = move;
  return [
    `${from} ${conversation}:`,
    isStray && 'stray',
    move.error && `ICMP ${move.error}`,
    flags && `${flags} seq ${sequence} ack ${acknowledged}`,
    bytes && `${bytes} bytes`,
    fragments && `in fragments ${fragments}`,
  ]
    .filter(Boolean)
    .join(' ');
}
