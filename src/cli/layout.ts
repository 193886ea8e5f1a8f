// Fits text to a width without breaking a word, a path or a command. The first line's indent is left to the caller.

/** It stands for the spaces that must not become line breaks. */
const GLUE = '\u00a0';
/** A table's last column is folded in place only if it has at least this many characters. */
const NARROWEST_COLUMN = 30;
const HANGING_INDENT = 4;
/** A shell word. An option keeps its value, and a pipe keeps the command that follows it. */
const SHELL_PIECE = /(?:[|&]+ +|-\S+ +(?![-|&]))?(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+/g;

export function foldProse(text: string, indent: number, width: number): string {
  const margin = `\n${' '.repeat(indent)}`;
  if (!Number.isFinite(width)) return text.replaceAll('\n', margin);
  const room = Math.max(width - indent, 1);
  const glued = text.replace(/`[^`\n]+`|\([\d.]+ s\)/g, (span) => span.replaceAll(' ', GLUE));
  const lines = glued.split('\n').flatMap((line) => {
    const own = ' '.repeat(line.length - line.trimStart().length);
    return Bun.wrapAnsi(line, Math.max(room - own.length, 1))
      .split('\n')
      .map((part) => own + part);
  });
  return lines
    .map((folded, index) => {
      const line = folded.replaceAll(GLUE, ' ');
      const excess = Bun.stringWidth(line) - room;
      const start = index === 0 ? '' : margin;
      if (excess <= 0) return start + line;
      if (folded.includes(GLUE)) return start + foldCommand(line, indent, width);
      // A long path or URL moves left, if that keeps it on one line.
      return excess <= indent ? margin.slice(0, -excess) + line : start + line;
    })
    .join('');
}

/** Continues a long command with backslashes, so that it can still be pasted into a shell. */
export function foldCommand(command: string, indent: number, width: number): string {
  if (indent + Bun.stringWidth(command) <= width || /\\$|(^| )#/.test(command)) return command;
  const [first = '', ...pieces] = command.match(SHELL_PIECE) ?? [];
  const lines = [' '.repeat(indent) + first];
  for (const piece of pieces) {
    const longer = `${lines.at(-1)} ${piece}`;
    if (Bun.stringWidth(`${longer} \\`) <= width) lines[lines.length - 1] = longer;
    else lines.push(' '.repeat(indent + 2) + piece);
  }
  return lines.join(' \\\n').slice(indent);
}

/** Aligns the columns. The cells that do not fit beside the others continue on an indented line. */
export function layOutTable(rows: string[][], indent: number, width: number): string {
  const widths = (rows[0] ?? []).map((_, column) => Math.max(...rows.map((row) => row[column]?.length ?? 0)));
  const hanging = indent + HANGING_INDENT;
  const lineOf = (row: string[]): string => {
    let line = ' '.repeat(indent);
    for (const [column, cell] of row.entries()) {
      const isLast = column === row.length - 1;
      const room = width - line.length;
      const canFold = isLast && room >= NARROWEST_COLUMN && cell.split(/\s/).every((word) => word.length <= room);
      if (column > 0 && cell && cell.length > room && !canFold)
        return `${line.trimEnd()}\n${' '.repeat(hanging)}${foldProse(row.slice(column).join('  '), hanging, width)}`;
      line += isLast ? foldProse(cell, line.length, width) : `${cell.padEnd(widths[column] ?? 0)}  `;
    }
    return line;
  };
  return rows.map((row) => lineOf(row).trimEnd()).join('\n');
}
