import { beforeEach, type RunnerTask, TestRunner, test } from 'vitest';

type Work = () => Promise<unknown>;
type Step = { task: RunnerTask; body: Work; state: 'not started' | 'started' | 'completed' };

const NO_TIMEOUT = 0;
const isDisabled = (task?: RunnerTask): boolean => !!task && (task.mode === 'skip' || isDisabled(task.suite));
const testsIn = (task: RunnerTask): RunnerTask[] => (task.type === 'test' ? [task] : task.tasks.flatMap(testsIn));

/**
 * Returns `test` for a file or `describe` whose tests share hosts. Call it after `useLab`.
 *
 * `test.step` declares a test that the later ones depend on. If `-t` filters a step out, the first selected test after
 * it runs it. Vitest's hooks do not run for such a step, so pass what must precede each test and step as `prepare`.
 * If a step throws or times out, the later tests fail immediately and name it, unless SLIPWAY_TEST_KEEP_GOING is 1.
 */
export function useSteps(prepare?: Work) {
  const steps: Step[] = [];

  /** A failed `expect.soft` does not throw, so such a step still counts as completed. */
  async function run(step: Step) {
    step.state = 'started';
    await step.body();
    step.state = 'completed';
  }

  function step(name: string, body: Work) {
    test(name, () => run(declared));
    const declared: Step = {
      task: TestRunner.getCurrentSuite().tasks.at(-1) as RunnerTask,
      body,
      state: 'not started',
    };
    // No filter has been applied yet, so only the test file itself can have disabled the step.
    if (!isDisabled(declared.task)) steps.push(declared);
  }

  beforeEach(async ({ task }) => {
    const order = testsIn(task.file);
    for (const earlier of steps.filter((each) => order.indexOf(each.task) < order.indexOf(task))) {
      const failure = `This test depends on a step that failed: ${earlier.task.name}`;
      if (earlier.state === 'started' && process.env.SLIPWAY_TEST_KEEP_GOING !== '1') throw new Error(failure);
      if (earlier.state !== 'not started') continue;
      console.log(`Running an earlier step first: ${earlier.task.name}`);
      await prepare?.();
      await run(earlier).catch((cause) => Promise.reject(new Error(failure, { cause })));
    }
    await prepare?.();
  }, NO_TIMEOUT);

  return Object.assign(test.extend({}), { step, stepIf: (condition: boolean) => (condition ? step : test.skip) });
}
