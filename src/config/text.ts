/** UTF-8 or UTF-16, as YAML allows and Kubernetes reads, with any kind of line ending. */
export function decodeText(bytes: Buffer): string {
  const startsWith = (first: number, second: number): boolean =>
    bytes[0] === first && bytes[1] === second;
  let encoding = 'utf-8';
  if (startsWith(0xff, 0xfe) || (bytes[0] !== 0 && bytes[1] === 0)) encoding = 'utf-16le';
  if (startsWith(0xfe, 0xff) || (bytes[0] === 0 && bytes[1] !== 0)) encoding = 'utf-16be';
  return new TextDecoder(encoding).decode(bytes).replace(/\r\n?/g, '\n');
}
