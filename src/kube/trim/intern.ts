/** Above any cluster's count of nodes. Names of nodes that have gone are dropped at this size. */
const MAX_STRINGS = 20_000;
const strings = new Map<string, string>();

/** Returns one shared copy of a string that many objects repeat, such as a node's name. */
export function intern(text: string): string {
  const known = strings.get(text);
  if (known !== undefined) return known;
  if (strings.size === MAX_STRINGS) strings.clear();
  strings.set(text, text);
  return text;
}
