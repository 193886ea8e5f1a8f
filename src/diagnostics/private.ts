import { secret } from '../engine/redact.ts';
import { decodeSecret } from '../kube/objects.ts';
import type { Secret } from '../kube/resources.ts';

/** Keys of Secrets whose values are names and addresses, which a report would be useless without. */
const PLAIN_KEY =
  /^(PIPEOPS_(API_URL|CLUSTER_NAME)|ENABLE_INGRESS_SYNC|namespace|description|expiration|token-id|auth-extra-groups|usage-.*|.*user(name)?)$/;
/** Within Helm values, most of which are ordinary words. */
const CREDENTIAL_KEY = /(password|token|secret|(secret|access|api|private)_?key)$/i;

/** Marks a Secret's values for the redactor. Slipway's own hold many in one JSON text, and a log echoes them singly. */
export function markValues(stored: Secret): void {
  for (const [key, value] of Object.entries(decodeSecret(stored))) {
    if (!PLAIN_KEY.test(key)) secret(value.trim());
    if (!stored.metadata.name.startsWith('slipway-') || !key.endsWith('.json')) continue;
    const { inputs = {}, values } = JSON.parse(value);
    markTexts(Object.values(inputs), true);
    markTexts(values, false);
  }
}

function markTexts(value: unknown, isSecret: boolean): void {
  if (typeof value === 'string' && isSecret) secret(value.trim());
  if (typeof value !== 'object' || !value) return;
  for (const [key, inner] of Object.entries(value))
    markTexts(inner, Array.isArray(value) ? isSecret : CREDENTIAL_KEY.test(key));
}

/** A container's last message is whatever it wrote, and may be the end of its log. */
export function withoutLastMessages(pod: object): object {
  return JSON.parse(
    JSON.stringify(pod, (key, value) => (key === 'terminated' ? { ...value, message: undefined } : value)),
  );
}
