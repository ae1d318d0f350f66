import { type Contender, CONTENDERS } from '../contenders.ts';
import { figure, median, type Row } from './results.ts';

const [WIDTH, LABELS, BARS, LINE] = [640, 170, 370, 28];

/** A bar for each proxy, on a background of its own so that it reads in any theme. */
export function chartOf(title: string, row: Row): string {
  const bars = (Object.keys(CONTENDERS) as Contender[]).flatMap((contender) => {
    const cell = row[contender];
    return cell && contender !== 'none'
      ? [{ ...CONTENDERS[contender], ...cell, value: median(cell.samples) }]
      : [];
  });
  const longest = Math.max(...bars.map(({ value }) => value));
  const height = LINE * (bars.length + 1.5);
  const shapes = bars.flatMap(({ label, proxy, value, capped }, i) => {
    const [top, length] = [LINE * (i + 1.25), Math.max(1, Math.round((BARS * value) / longest))];
    const fill = proxy === 'holdfast' ? '#1f6feb' : '#8c959f';
    return [
      `<text x="${LABELS - 8}" y="${top + 15}" text-anchor="end">${label}</text>`,
      `<rect x="${LABELS}" y="${top}" width="${length}" height="20" fill="${fill}"/>`,
      `<text x="${LABELS + length + 6}" y="${top + 15}">${capped ? 'over ' : ''}${figure(value)}</text>`,
    ];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${height}" font-family="sans-serif" font-size="13">`,
    `<rect width="100%" height="100%" fill="#fff"/>`,
    `<text x="12" y="21" font-weight="bold">${title}</text>`,
    ...shapes,
    '</svg>\n',
  ].join('\n');
}
