import { once } from 'node:events';
import { connect, type TcpNetConnectOpts } from 'node:net';

/** Whether a TCP connection is accepted before the signal aborts. No data is sent. */
export async function canConnect(options: TcpNetConnectOpts, signal: AbortSignal): Promise<boolean> {
  const socket = connect(options);
  try {
    await once(socket, 'connect', { signal });
    return true;
  } catch {
    return false;
  } finally {
    socket.on('error', () => {}).destroy();
  }
}
