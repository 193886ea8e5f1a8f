/** Content by its upstream address without the scheme, `HOST/PATH`, URL-decoded. `file` is a path on this machine. */
export type Files = Record<string, string | Uint8Array | { file: string } | { redirect: string }>;

/** Runs once in each process that starts a lab, so anything slow belongs in a cached `layer`. */
export type Publisher = () => Promise<Files>;
