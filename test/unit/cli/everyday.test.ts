import { describe, expect, test } from 'vitest';
import { tunnelCommand } from '../../../src/actions/dashboard.ts';
import { imageNamed } from '../../../src/actions/image.ts';
import { kubeconfigFor } from '../../../src/actions/kubectl.ts';
import { parseArguments } from '../../../src/cli/parse.ts';
import { parseSetting, resolveSettings } from '../../../src/settings/resolve.ts';
import { withName } from '../../../src/target/name.ts';
import { commandFor, K3S, selectCluster, selectFromTraces } from '../../../src/target/select.ts';

const parsed = (line: string) => {
  const { command, operands, flags } = parseArguments(line.split(' '));
  return [command.name, operands.join(' '), flags];
};

describe('the command line', () => {
  test.each([
    ['kubectl --help', ['kubectl', '--help', {}]],
    ['kubectl', ['kubectl', '', {}]],
    ['kubectl exec a --json=x --context b -- ls -json', ['kubectl', 'exec a --json=x --context b -- ls -json', {}]],
    ['--name helm --json kubectl get -o json', ['kubectl', 'get -o json', { name: 'helm', json: true }]],
    ['helm --name=a --cluster-type kind list --name b', ['helm', 'list --name b', { name: 'a', clusterType: 'kind' }]],
    ['--name a status', ['status', '', { name: 'a' }]],
    ['--cluster-name kubectl', ['install', '', { clusterName: 'kubectl' }]],
    ['--name=start', ['install', '', { name: 'start' }]],
    ['install --name start', ['install', '', { name: 'start' }]],
  ])('%s', (line, expected) => expect(parsed(line)).toEqual(expected));

  test.each(['--name stop', '--yes --name uninstall --json'])(
    '%s, as an empty variable leaves it, installs nothing',
    (line) => {
      expect(() => parsed(line)).toThrow(/--name has no value/);
    },
  );

  test('a dry run is refused for kubectl, which would really run', () => {
    expect(() => parsed('--dry-run kubectl delete pod a')).toThrow(/Unknown option '--dry-run'/);
  });

  test('the help is grouped by task, and describes --name', () => {
    expect(parseArguments(['--help'])).toMatch(/^Use a cluster:\n {2}list .*^Nodes and fleets:\n/ms);
    expect(parseArguments(['install', '--help'])).toContain('--name <name>');
    expect(parseArguments(['help', 'kubectl'])).toContain('slipway --name dev kubectl');
  });
});

test.each([
  ['kubectl', 'get pods', 'target'],
  ['kubectl', 'exec a -- ls -h --context x', 'target'],
  ['kubectl', 'config set-context --current --namespace a', 'target'],
  ['kubectl', 'get pods --context=prod', 'own'],
  ['kubectl', 'config use-context prod', 'own'],
  ['kubectl', 'version --client', 'none'],
  ['helm', 'diff upgrade --context 3', 'target'],
  ['helm', 'list --kube-context prod', 'own'],
  ['helm', 'install -h', 'none'],
] as const)('%s %s uses the kubeconfig: %s', (tool, line, expected) => {
  expect(kubeconfigFor(tool, line.split(' '))).toBe(expected);
});

test.each([
  [' VPS.example.com\r', 'vps.example.com'],
  ['https://vps.example.com:7443/', 'vps.example.com:7443'],
  ['fd00::1', '[fd00::1]'],
  ['[fd00::1]:7443', '[fd00::1]:7443'],
])('--address %j', (typed, expected) => {
  expect(parseSetting('address', typed, '--address')).toBe(expected);
  expect(parseSetting('address', expected, '--address')).toBe(expected);
});

test.each(['a b', 'http://a', 'a:0', 'a/path', 'me@a'])('--address %j is refused', (typed) => {
  expect(() => parseSetting('address', typed, '--address')).toThrow(/must be a host name/);
});

test('an operand of image import is an image unless it is, or looks like, a file', () => {
  const typed = ['myapp', 'localhost:5000/a/b:dev', 'app.tar', './app', '/srv/app', '-'];
  expect(typed.map((each) => imageNamed(each, false))).toEqual(['myapp:latest', typed[1], ...Array(4).fill(undefined)]);
  expect(imageNamed('myapp:dev', true)).toBeUndefined();
});

test("the tunnel goes to the session's own address and port", () => {
  expect(tunnelCommand('1.2.3.4 5 10.0.0.5 2222', 'dev', 3001)).toBe(
    'ssh -L 3001:127.0.0.1:3001 -N -p 2222 dev@10.0.0.5',
  );
  expect(tunnelCommand(undefined, 'dev', 3000)).toBeUndefined();
});

describe('--name', () => {
  const [kind, k3d] = ['kind', 'k3d'].map((type) => ({ type, name: 'dev' }));
  const other = { type: 'kind', name: 'other' };
  const remote = { type: 'existing', name: 'uid', uid: 'uid', context: 'admin@prod', aliases: ['shop'] };
  const select = (given, known) => selectCluster(resolveSettings(given), known);

  test('picks among all that the host knows', () => {
    const known = [K3S, kind, other, remote];
    const names = ['k3s', 'DEV', 'other', 'admin@prod', 'shop'];
    expect(names.map((name) => select({ name }, known))).toEqual([K3S, kind, other, remote, remote]);
  });

  test('a new name means a new cluster of the one type in use, and never an existing cluster', () => {
    expect(select({ name: 'New' }, [kind, remote])).toEqual({ type: 'kind', name: 'new' });
    expect(select({ name: 'new' }, [remote])).toBeUndefined();
    expect(
      selectFromTraces(resolveSettings({ name: 'new' }), { unrecorded: [kind], currentContext: 'a' }),
    ).toBeUndefined();
  });

  test("it must follow the tool's naming rule, and agree with the tool's variable", () => {
    expect(() => select({ name: 'a_b', clusterType: 'kind' }, [])).toThrow(/--name is "a_b", but must be/);
    expect(() => select({ name: 'dev', kindClusterName: 'other' }, [kind, other])).toThrow(
      '--name is dev, but KIND_CLUSTER_NAME is other.',
    );
    expect(select({ name: 'dev', kindClusterName: 'dev', k3dClusterName: 'x' }, [kind])).toEqual(kind);
  });

  test('each choice in the advice for an ambiguity picks its cluster', () => {
    const known = [K3S, kind, k3d, other];
    const { fix } = (() => {
      try {
        return select({}, known);
      } catch (error) {
        return error;
      }
    })();
    const choices = fix.replace(/^Select one: |\.$/g, '').split('; or ');
    expect(choices.map((flags) => select(parsed(`status ${flags}`)[2], known))).toEqual(known);
    expect(commandFor(other, ['kubectl', 'get'])).toBe('slipway --cluster-type kind --name other kubectl get');
  });

  const named = (overrides, previous, intent = 'install') => {
    const target = {
      cluster: { type: 'k3s' },
      local: { site: { name: 'k3s' }, state: previous.clusterName ? 'running' : 'absent' },
      previous,
      settings: resolveSettings(overrides, previous),
    };
    const { name, clusterName } = withName({ overrides, sources: {}, intent } as never, target as never).settings;
    return [name, clusterName];
  };

  test('names a new k3s, also in PipeOps, and never renames one', () => {
    expect(named({ name: 'web' }, {})).toEqual(['web', 'web']);
    expect(named({ name: 'web', clusterName: 'Shop' }, {})).toEqual(['web', 'Shop']);
    expect(named({ name: 'k3s' }, { name: 'web', clusterName: 'Shop' })).toEqual(['web', 'Shop']);
    expect(named({ name: 'web', unset: ['cluster-name'] }, { name: 'web', clusterName: 'web' })).toEqual([
      'web',
      'web',
    ]);
    expect(() => named({ name: 'second' }, { clusterName: 'default-cluster' })).toThrow(/Its k3s is named k3s/);
  });
});
