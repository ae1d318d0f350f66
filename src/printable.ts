// Control characters can rewrite a terminal or forge a log line; bidirectional marks reorder one.
const UNPRINTABLE = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;

/** Spells such characters as JSON escapes, so text from outside stays one line of plain text. */
export function printable(text: string): string {
  return text.replace(UNPRINTABLE, (character) =>
    character === '\n' ? '\\n' : `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** Keeps the line breaks of a message that has several lines. */
export function printableLines(text: string): string {
  return text.split('\n').map(printable).join('\n');
}
