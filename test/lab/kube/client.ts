import { once } from 'node:events';
import type { IncomingMessage } from 'node:http';
import { Agent, request } from 'node:https';
import { text } from 'node:stream/consumers';
import type { ApiObject } from './objects.ts';

/** The server closes an idle connection after 90 s, which a request on it could race. */
const IDLE_MS = 30_000;

/** A small API client with an administrator's rights. */
export class ApiClient {
  readonly #url: string;
  readonly #token: string;
  readonly #agent: Agent;

  constructor(url: string, ca: string, token: string) {
    this.#url = url;
    this.#token = token;
    this.#agent = new Agent({ ca, keepAlive: true, maxSockets: 16, timeout: IDLE_MS });
  }

  /** Creates the object or makes it equal to this one, status included. Returns it as stored. */
  async apply<T extends ApiObject>(object: T): Promise<T> {
    const { status, ...rest } = object;
    const path = pathOf(object);
    const query = '?fieldManager=lab&force=true';
    const stored = await this.request<T>('PATCH', path + query, rest, 'apply-patch+yaml');
    // Server-side apply refuses a Node with two addresses of one type.
    return status
      ? this.request('PATCH', `${path}/status`, { status }, 'merge-patch+json')
      : stored;
  }

  get<T extends ApiObject>(object: T): Promise<T> {
    return this.request('GET', pathOf(object));
  }

  /** Sends a JSON merge patch. */
  patch<T extends ApiObject>(object: T, patch: object): Promise<T> {
    return this.request('PATCH', pathOf(object), patch, 'merge-patch+json');
  }

  async delete(object: ApiObject): Promise<void> {
    await this.request('DELETE', pathOf(object));
  }

  /** `list('/api/v1/events')`. */
  async list<T = ApiObject>(path: string): Promise<T[]> {
    return (await this.request<{ items: T[] }>('GET', path)).items;
  }

  /** The API server has warnings of its own about a Service, when its repair loop meets a new one. */
  holdfastEvents<T = ApiObject>(): Promise<T[]> {
    return this.list('/apis/events.k8s.io/v1/events?fieldSelector=reportingController%3Dholdfast');
  }

  /** Any other call. Throws unless the server answers 2xx. */
  async request<T>(method: string, path: string, body?: object, format = 'json'): Promise<T> {
    const headers = {
      authorization: `Bearer ${this.#token}`,
      'content-type': `application/${format}`,
    };
    const call = request(this.#url + path, { method, headers, agent: this.#agent });
    call.end(body && JSON.stringify(body));
    const [response] = (await once(call, 'response')) as [IncomingMessage];
    const answer = await text(response);
    const { statusCode = 0 } = response;
    if (statusCode >= 300) throw new Error(`${method} ${path}: ${statusCode} ${answer}`);
    return (response.headers['content-type']?.includes('json') ? JSON.parse(answer) : answer) as T;
  }

  /** Drops idle connections, which a stopped server has left useless. */
  disconnect(): void {
    this.#agent.destroy();
  }
}

export function pathOf({ apiVersion, kind, metadata }: ApiObject): string {
  const group = apiVersion === 'v1' ? 'api/v1' : `apis/${apiVersion}`;
  const scope = metadata.namespace ? `/namespaces/${metadata.namespace}` : '';
  return `/${group}${scope}/${kind.toLowerCase()}s/${metadata.name}`;
}
