import { messageOf } from '../errors.ts';

/** What a check saw. `fail` stops Holdfast from working; `warn` may surprise; `skip` was not checked. */
export type Finding =
  | { readonly status: 'ok'; readonly detail: string }
  | { readonly status: 'warn' | 'fail' | 'skip'; readonly detail: string; readonly fix: string };

export const ok = (detail: string): Finding => ({ status: 'ok', detail });
export const warning = (detail: string, fix: string): Finding => ({ status: 'warn', detail, fix });
export const failure = (detail: string, fix: string): Finding => ({ status: 'fail', detail, fix });
export const skipped = (detail: string, fix: string): Finding => ({ status: 'skip', detail, fix });

/** An error for operators gives the cause in its first sentence, and what to do in the rest. */
export function failureFrom(error: unknown): Finding {
  const [cause = '', ...advice] = messageOf(error).split(/\. (?=[A-Z])/);
  return failure(
    cause,
    advice.join('. ') || 'run doctor as root on the node, and report this if it persists',
  );
}
