// restic is published only as .bz2. Bun cannot read that, and Debian's and Ubuntu's server images have no bzip2.

const BLOCK_MARK = 0x314159265359;
const END_MARK = 0x177245385090;
const SYMBOLS_IN_GROUP = 50;
const LONGEST_CODE = 20;

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte << 24;
  for (let bit = 0; bit < 8; bit++) crc = (crc << 1) ^ (crc < 0 ? 0x04c11db7 : 0);
  return crc;
});

const damaged = (): Error => new Error('The bzip2 data is damaged');
const range = (length: number): Uint8Array => Uint8Array.from({ length }, (_, index) => index);

class Bits {
  private at = 0;

  constructor(private readonly bytes: Uint8Array) {}

  bit(): number {
    const byte = this.bytes[this.at >> 3];
    if (byte === undefined) throw damaged();
    return (byte >> (7 - (this.at++ & 7))) & 1;
  }

  read(count: number): number {
    let value = 0;
    for (let index = 0; index < count; index++) value = value * 2 + this.bit();
    return value;
  }
}

/** Decompresses one bzip2 stream, one block at a time. */
export function* bunzip2(bytes: Uint8Array): Generator<Uint8Array> {
  if (!/^BZh[1-9]$/.test(String.fromCharCode(...bytes.subarray(0, 4)))) throw damaged();
  const block = new Uint8Array(((bytes[3] as number) - 48) * 100_000);
  const links = new Uint32Array(block.length);
  const bits = new Bits(bytes.subarray(4));
  for (let mark = bits.read(48); mark !== END_MARK; mark = bits.read(48)) {
    const [crc, isRandomised, origin] = [bits.read(32), bits.bit(), bits.read(24)];
    if (mark !== BLOCK_MARK || isRandomised) throw damaged();
    const plain = unsort(readBlock(bits, block), origin, links);
    let actual = -1;
    for (let at = 0; at < plain.length; at++)
      actual = (actual << 8) ^ (CRC_TABLE[(actual >>> 24) ^ (plain[at] as number)] as number);
    if (~actual >>> 0 !== crc) throw damaged();
    yield plain;
    // Without a garbage collection here, memory use would grow to the size of the whole file.
    Bun.gc(true);
  }
}

function moveToFront(list: Uint8Array, index: number): number {
  const item = list[index] as number;
  list.copyWithin(1, 0, index);
  list[0] = item;
  return item;
}

/** Reads the lengths of a canonical Huffman code, and returns the function that reads one symbol with it. */
function readCode(bits: Bits, symbolCount: number): () => number {
  const byLength = Array.from({ length: LONGEST_CODE + 1 }, (): number[] => []);
  for (let symbol = 0, length = bits.read(5); symbol < symbolCount; symbol++) {
    while (bits.bit()) length += bits.bit() ? -1 : 1;
    byLength[length]?.push(symbol);
  }
  return () => {
    for (let length = 1, code = 0; length <= LONGEST_CODE; length++) {
      const symbols = byLength[length] as number[];
      code = code * 2 + bits.bit();
      if (code < symbols.length) return symbols[code] as number;
      code -= symbols.length;
    }
    throw damaged();
  };
}

/** Undoes the Huffman and move-to-front coding, into `block`. */
function readBlock(bits: Bits, block: Uint8Array): Uint8Array {
  const rows = range(16).map(() => bits.bit());
  const used = range(256).filter((byte) => rows[byte >> 4] && bits.bit());
  const groups = range(bits.read(3));
  const selectors = Array.from({ length: bits.read(15) }, () => {
    let index = 0;
    while (bits.bit()) index++;
    return moveToFront(groups, index);
  });
  const codes = Array.from(groups, () => readCode(bits, used.length + 2));

  for (let count = 0, size = 0, weight = 1; ; count++) {
    const symbol = codes[selectors[Math.floor(count / SYMBOLS_IN_GROUP)] ?? -1]?.();
    if (symbol === undefined || size > block.length) throw damaged();
    if (symbol === used.length + 1) return block.subarray(0, size);
    if (symbol < 2) {
      // Symbols 0 and 1 (RUNA and RUNB) are the digits of a count of how often the front byte repeats.
      block.fill(used[0] as number, size, size + (symbol + 1) * weight);
      size += (symbol + 1) * weight;
      weight *= 2;
    } else {
      block[size++] = moveToFront(used, symbol - 1);
      weight = 1;
    }
  }
}

/** Undoes the Burrows-Wheeler transform, and the coding in which a count follows four equal bytes. */
function unsort(block: Uint8Array, origin: number, links: Uint32Array): Uint8Array {
  const starts = new Uint32Array(257);
  for (let at = 0; at < block.length; at++) (starts[(block[at] as number) + 1] as number)++;
  for (let byte = 1; byte < 256; byte++) (starts[byte] as number) += starts[byte - 1] as number;
  for (let index = 0; index < block.length; index++) links[(starts[block[index] as number] as number)++] = index;

  let plain = new Uint8Array(block.length + 256);
  let size = 0;
  for (let left = block.length, at = origin, last = -1, equal = 0; left > 0; left--) {
    at = links[at] as number;
    const byte = block[at] as number;
    if (size + 255 > plain.length) plain = Buffer.concat([plain], plain.length * 2);
    if (equal === 4) {
      plain.fill(last, size, size + byte);
      size += byte;
      equal = 0;
    } else {
      equal = byte === last ? equal + 1 : 1;
      last = byte;
      plain[size++] = byte;
    }
  }
  return plain.subarray(0, size);
}
