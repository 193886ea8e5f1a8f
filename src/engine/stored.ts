import * as z from 'zod/mini';
import { SlipwayError } from './errors.ts';
import { parseJson } from './values.ts';

/** Whether the kernel accepts this text as a path. The file need not exist. */
export function isPathName(text: string): boolean {
  const parts = text.split('/');
  return !text.includes('\0') && text.length < 4096 && parts.every((part) => Buffer.byteLength(part) <= 255);
}

export const storedPath = z.string().check(z.minLength(1), z.refine(isPathName));

/** Parses data that Slipway stored. Returns undefined if it is corrupt; a format after `newest` throws `tooNew`. */
export function parseVersioned<T>(
  text: string,
  schema: z.ZodMiniType<T>,
  newest: number,
  tooNew: (format: number) => Error,
): T | undefined {
  const data = parseJson<{ format?: unknown } | null>(text);
  if (typeof data?.format === 'number' && data.format > newest) throw tooNew(data.format);
  try {
    return schema.safeParse(data).data;
  } catch (error) {
    // A value that is nested thousands of levels deep overflows the stack.
    if (error instanceof RangeError) return undefined;
    throw error;
  }
}

/** The usual `tooNew`. */
export function writtenByNewer(code: string, where: string): (format: number) => SlipwayError {
  return (format) =>
    new SlipwayError(code, `${where} was written by a newer Slipway (format ${format}).`, {
      fix: 'Install the newest Slipway and run the same command.',
    });
}
