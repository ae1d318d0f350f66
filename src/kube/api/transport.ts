import type { IncomingHttpHeaders } from 'node:http';
import type { Readable } from 'node:stream';

export interface HttpRequest {
  readonly method: 'GET' | 'POST';
  readonly path: string;
  readonly headers: Record<string, string>;
  readonly body: string | undefined;
  readonly signal: AbortSignal;
}

export interface HttpResponse {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly body: Readable;
}

/** Carries requests to one server. */
export interface Transport {
  send(request: HttpRequest): Promise<HttpResponse>;
  /** Called once no request is in flight. */
  close(): void;
}

export interface TransportEvents {
  /** Requests in flight may finish, but new ones must go elsewhere. */
  goaway(): void;
  lost(reason: Error): void;
}
