import { permitted, type SourceContext } from './context.ts';
import type { EndpointSlice, Node, ObjectKey, Service } from './objects.ts';

/** Trimmed objects outside the store: those of one manifest, or of a snapshot. */
export interface Content {
  readonly services: Map<ObjectKey, Service>;
  readonly slices: Map<ObjectKey, EndpointSlice>;
  node: Node | undefined;
}

export function emptyContent(): Content {
  return { services: new Map(), slices: new Map(), node: undefined };
}

export function permittedServices(
  { services }: Content,
  context: SourceContext,
): Content['services'] {
  return new Map([...services].map(([key, service]) => [key, permitted(service, context)]));
}

/** Where two parts define the same object, the later one wins. */
export function mergeContent(parts: Iterable<Content>): Content {
  const merged = emptyContent();
  for (const { services, slices, node } of parts) {
    for (const service of services.values()) merged.services.set(service.key, service);
    for (const slice of slices.values()) merged.slices.set(slice.key, slice);
    merged.node = node ?? merged.node;
  }
  return merged;
}
