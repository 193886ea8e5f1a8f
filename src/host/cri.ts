// Calls to a container runtime's image service, over the gRPC API (CRI) that the kubelet uses.

import { pollUntil } from '../engine/async.ts';

const POLL_MS = 100;

/**
 * Waits until the runtime is ready, and has it pull an image. The runtime applies its own mirrors, credentials, proxy
 * and snapshotter, exactly as it does for a pod.
 */
export async function pullThroughCri(socket: string, image: string, signal: AbortSignal): Promise<void> {
  const isReady = (): Promise<boolean> =>
    call(socket, 'ImageFsInfo', Buffer.alloc(0), signal).then(
      () => true,
      () => false,
    );
  await pollUntil(isReady, signal, POLL_MS);
  // The request is PullImageRequest { image: ImageSpec { image } }.
  await call(socket, 'PullImage', firstField(firstField(Buffer.from(image))), signal);
}

/** Encodes a protobuf message whose only field has the number 1 and contains a string or another message. */
function firstField(content: Buffer): Buffer {
  const length: number[] = [];
  let rest = content.length;
  for (; rest > 0x7f; rest >>= 7) length.push(0x80 | (rest & 0x7f));
  return Buffer.concat([Buffer.from([0x0a, ...length, rest]), content]);
}

/** Only the status of the response is read, so no gRPC library is needed. */
async function call(socket: string, method: string, message: Buffer, signal: AbortSignal): Promise<void> {
  const [http2, net] = await Promise.all([import('node:http2'), import('node:net')]);
  signal.throwIfAborted();
  const { promise: status, resolve, reject } = Promise.withResolvers<Record<string, unknown>>();
  const abort = (): void => reject(signal.reason);
  const connection = net.connect(socket).on('error', reject);
  const session = http2.connect('http://localhost', { createConnection: () => connection }).on('error', reject);
  signal.addEventListener('abort', abort);
  try {
    const prefix = Buffer.alloc(5);
    prefix.writeUInt32BE(message.length, 1);
    const path = `/runtime.v1.ImageService/${method}`;
    session
      .request({ ':method': 'POST', ':path': path, 'content-type': 'application/grpc', te: 'trailers' })
      // A call that fails has its status in the headers, and no trailers.
      .on('response', (headers) => 'grpc-status' in headers && resolve(headers))
      .on('trailers', resolve)
      .on('error', reject)
      .on('close', () => reject(new Error(`${socket} closed the connection`)))
      .resume()
      .end(Buffer.concat([prefix, message]));
    const { 'grpc-status': code, 'grpc-message': reason } = await status;
    if (code !== '0') throw new Error(`${method} failed with gRPC status ${code}: ${reason}`);
  } finally {
    signal.removeEventListener('abort', abort);
    session.destroy();
    connection.destroy();
  }
}
