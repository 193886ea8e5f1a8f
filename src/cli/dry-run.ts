/** The last line of every dry run. */
export const DRY_RUN_OVER = 'This was a dry run: nothing was changed.';
