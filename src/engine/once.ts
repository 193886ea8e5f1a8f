/** Runs `work` at the first call and shares its result. A failure is not kept, so a later call tries again. */
export function once<Arguments extends unknown[], Result>(
  work: (...args: Arguments) => Promise<Result>,
): (...args: Arguments) => Promise<Result> {
  let result: Promise<Result> | undefined;
  return (...args) => {
    result ??= work(...args).catch((error) => {
      result = undefined;
      throw error;
    });
    return result;
  };
}
