// The text around the list of commands in `slipway --help`.

export const ABOUT =
  'Slipway installs and maintains a Kubernetes cluster (k3s, k3d, kind or minikube) with monitoring. ' +
  'It can also deploy the agent that connects the cluster to PipeOps, a hosted deployment platform.';

/** Each line fits in 80 columns, and can be copied to a shell. */
export const COMMON_TASKS = `Common tasks:
  Try it on a laptop, with Docker and no PipeOps token:
    slipway install --cluster-type kind --no-agent
    slipway kubectl get pods -A
    slipway uninstall --uninstall-cluster

  Run it in production, on a Linux server:
    export PIPEOPS_TOKEN=TOKEN
    slipway install --cluster-type k3s --cluster-name NAME
    export RESTIC_REPOSITORY=s3:https://HOST/BUCKET RESTIC_PASSWORD=PASSWORD
    export AWS_ACCESS_KEY_ID=ID AWS_SECRET_ACCESS_KEY=KEY
    slipway backup --schedule daily --keep 7
    slipway status

  Move from the PipeOps scripts, on the host where the agent already runs:
    slipway install --dry-run
    slipway install

  Recover a dead server, on a new host with the same RESTIC_ and AWS_ variables:
    slipway backup list
    slipway restore
`;

export const MORE_HELP = `
With no command, slipway runs install. Add --dry-run to see what a command would
change. For the options of a command, run: slipway COMMAND --help`;
