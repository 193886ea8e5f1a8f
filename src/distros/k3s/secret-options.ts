const SECRET_OPTION = /token$|secret(-key)?$|password|access-key|datastore-endpoint|vpn-auth$/;
/** As in `--kube-apiserver-arg=some-secret=value`. */
const SECRET_ARGUMENT = /^[\w-]*(?:secret|password|token)=(.+)$/;

/** The part of one of k3s's options that is secret, if any is. */
export function secretIn(name: string, value: string): string | undefined {
  return SECRET_OPTION.test(name) ? value : SECRET_ARGUMENT.exec(value)?.[1];
}
