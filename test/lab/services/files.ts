import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { pipeline } from 'node:stream/promises';
import { Site } from './site.ts';

export type Entry = { file: string } | { redirect: string };

export type Fault = {
  /** Respond with this status and no file. */
  status?: number;
  /** Respond with status 200 and a login page, as a captive portal does. */
  html?: boolean;
  /** Send the right length, with one byte changed. */
  corrupt?: boolean;
  /** Close the connection after this many bytes of the body. */
  cutAfter?: number;
  /** Stop sending after this many bytes of the body. */
  stallAfter?: number;
  ignoreRange?: boolean;
  /** The number of requests that are affected. By default, all are until the fault is cleared. */
  times?: number;
};

export type FileRequest = { method: string; path: string; range?: string; client: string; status: number };

/** Serves published files with Range and ETag, and fails on demand. Paths are URL-decoded, with no leading slash. */
export class FileSite extends Site {
  private readonly entries = new Map<string, Entry>();
  private readonly faults = new Map<string, Fault>();
  private log: FileRequest[] = [];

  add(entries: Record<string, Entry>) {
    for (const [path, entry] of Object.entries(entries)) this.entries.set(path, entry);
  }

  unpublish(path: string) {
    this.entries.delete(path);
  }

  /** Applies to every path that ends with `pathEnd`. */
  fault(pathEnd: string, fault: Fault) {
    this.faults.set(pathEnd, fault);
  }

  clearFaults() {
    this.faults.clear();
  }

  requests() {
    return this.log;
  }

  clearRequests() {
    this.log = [];
  }

  protected async find(path: string) {
    return this.entries.get(path);
  }

  private takeFault(path: string): Fault {
    const [key, fault] = [...this.faults].find(([pathEnd]) => path.endsWith(pathEnd)) ?? ['', {}];
    if (fault.times !== undefined && --fault.times <= 0) this.faults.delete(key);
    return fault;
  }

  protected async respond(request: IncomingMessage, response: ServerResponse) {
    const path = decodeURIComponent(String(request.url).split('?')[0].slice(1));
    const { method = 'GET', headers, socket } = request;
    const head = (status: number, fields = {}) => {
      this.log.push({ method, path, range: headers.range, client: String(socket.remoteAddress), status });
      return response.writeHead(status, fields);
    };
    const fault = this.takeFault(path);
    if (fault.status) return head(fault.status).end(`Error ${fault.status}\n`);
    if (fault.html) {
      return head(200, { 'content-type': 'text/html' }).end(
        '<!DOCTYPE html>\n<html><body>Please sign in</body></html>\n',
      );
    }
    const entry = await this.find(path);
    if (!entry) return head(404).end('Not Found\n');
    if ('redirect' in entry) return head(302, { location: entry.redirect }).end();

    const { size, mtimeMs, ino } = await stat(entry.file);
    const etag = `"${ino}-${size}-${Math.floor(mtimeMs)}"`;
    if (headers['if-none-match'] === etag) return head(304, { etag }).end();
    const rangeHolds = !fault.ignoreRange && (headers['if-range'] ?? etag) === etag;
    const range = rangeHolds ? /^bytes=(\d+)-(\d*)$/.exec(headers.range ?? '') : null;
    const start = Number(range?.[1] ?? 0);
    const end = Math.min(Number(range?.[2] || size), size - 1);
    if (range && start > end) return head(416, { 'content-range': `bytes */${size}` }).end();
    head(range ? 206 : 200, {
      etag,
      'accept-ranges': 'bytes',
      'content-type': 'application/octet-stream',
      'content-length': end - start + 1,
      ...(range && { 'content-range': `bytes ${start}-${end}/${size}` }),
    });
    if (method === 'HEAD' || size === 0) return response.end();
    await sendBody(response, entry.file, start, end, fault);
  }
}

async function sendBody(response: ServerResponse, file: string, start: number, end: number, fault: Fault) {
  const length = Math.min(end - start + 1, fault.cutAfter ?? fault.stallAfter ?? Infinity);
  const whole = length === end - start + 1;
  async function* body() {
    if (length === 0) return;
    let spoil = fault.corrupt;
    for await (const chunk of createReadStream(file, { start, end: start + length - 1, highWaterMark: 2 ** 20 })) {
      if (spoil) chunk[chunk.length >> 1] ^= 1;
      spoil = false;
      yield chunk;
    }
  }
  response.flushHeaders();
  await pipeline(body, response, { end: whole });
  if (!whole && fault.cutAfter !== undefined) response.write('', () => response.socket?.end());
}
