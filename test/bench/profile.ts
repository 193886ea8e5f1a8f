// Shows when a link was idle, and what Slipway was doing at that time.

const WINDOW_S = 2;

/** Samples the link until `stop`. Lab hosts share this machine's clock, so their logs have the same times. */
export function profile(received: () => number) {
  const started = Date.now();
  const totals = [received()];
  const timer = setInterval(() => totals.push(received()), WINDOW_S * 1000);
  return {
    stop: () => clearInterval(timer),
    describe(log: string) {
      const rates = totals.slice(1).map((total, n) => Math.round(((total - totals[n]) * 8) / 1e6 / WINDOW_S));
      const lines = log.matchAll(/^(\S+) (step \S+: (?:started|changed|skipped|failed)|prefetch: .*)/gm);
      const events = [...lines].map(
        ([, time, text]) => `${((Date.parse(time) - started) / 1000).toFixed(1).padStart(6)} s  ${text}`,
      );
      return [`Mbit/s, every ${WINDOW_S} s: ${rates.join(' ')}`, ...events].join('\n');
    },
  };
}
