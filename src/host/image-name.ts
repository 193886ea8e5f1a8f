/** `name` has the registry and the path as they were written. */
export function parseImage(image: string): { name: string; tag?: string; digest?: string } {
  const [, name = image, tag, digest] = /^(.+?)(?::([^/:@]+))?(?:@(.+))?$/.exec(image) ?? [];
  return { name, tag, digest };
}

/** Returns the fully qualified image name, as containerd writes it. */
export function fullImageName(image: string): string {
  const [first = '', ...rest] = image.replace(/^index\.docker\.io\//, 'docker.io/').split('/');
  const hasRegistry = rest.length > 0 && /[.:]|^localhost$/.test(first);
  const [registry, path] = hasRegistry ? [first, rest.join('/')] : ['docker.io', image];
  const library = registry === 'docker.io' && !path.includes('/') ? 'library/' : '';
  const { tag, digest } = parseImage(image);
  return `${registry}/${library}${path}${tag || digest ? '' : ':latest'}`;
}

/** The name by which a node finds an image: fully qualified, and without the tag if there is a digest. */
export function nameOnNode(image: string): string {
  const { name, digest } = parseImage(image);
  return fullImageName(digest ? `${name}@${digest}` : image);
}

export function isLatest(image: string): boolean {
  const { tag = 'latest', digest } = parseImage(image);
  return tag === 'latest' && !digest;
}

export function withTag(image: string, tag: string): string {
  return `${parseImage(image).name}:${tag}`;
}
