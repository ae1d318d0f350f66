// Reaching the API server wherever kube-proxy does: through proxies, and under any authority.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer as createHttpServer } from 'node:http';
import { createServer as createHttpsServer } from 'node:https';
import { connect, createServer, type Server, type Socket } from 'node:net';
import { join } from 'node:path';
import { test } from 'node:test';
import { createServer as createTlsServer } from 'node:tls';
import fc from 'fast-check';
import { dial } from '../../../src/kube/api/dial.ts';
import { proxyFor } from '../../../src/kube/api/proxy.ts';
import { systemClock } from '../../../src/kube/clock.ts';
import { scratchFolder, until } from './fixtures.ts';
import { listen, mockWorld, TLS, writeKubeconfig } from './mock-api.ts';

function splice(client: Socket, port: number) {
  const server = connect(port, '127.0.0.1').on('error', () => client.destroy());
  client.on('error', () => undefined).on('close', () => server.destroy());
  client.pipe(server).pipe(client);
}

/** Each wants the login `me:p@ss`, notes what it was asked for, and leads to `port` whatever that is. */
const PROXIES: Record<string, (port: number, asked: string[]) => Server> = {
  http: (port, asked) => tunnelling(createHttpServer(), port, asked),
  https: (port, asked) => tunnelling(createHttpsServer(TLS), port, asked),
  socks5: (port, asked) =>
    createServer(async (client) => {
      const next = async () => (await once(client, 'data'))[0] as Buffer;
      await next();
      client.write(Buffer.from([5, 2]));
      if (String(await next()) !== '\x01\x02me\x04p@ss')
        return void client.end(Buffer.from([1, 1]));
      client.write(Buffer.from([1, 0]));
      const request = await next();
      asked.push(`${request.subarray(4, 8).join('.')}:${request.readUInt16BE(8)}`);
      client.write(Buffer.from([5, 0, 0, 1, 0, 0, 0, 0, 0, 0]));
      splice(client, port);
    }),
};

function tunnelling(server: Server, port: number, asked: string[]) {
  return server.on('connect', ({ url, headers }, client: Socket) => {
    if (headers['proxy-authorization'] !== `Basic ${btoa('me:p@ss')}`)
      return void client.end('HTTP/1.1 407 No\r\n\r\n');
    asked.push(url);
    client.write('HTTP/1.1 200 OK\r\n\r\n');
    splice(client, port);
  });
}

for (const [scheme, makeProxy] of Object.entries(PROXIES)) {
  test(`proxy-url with ${scheme} is followed, and a wrong password is never logged`, async (t) => {
    const { api, open } = await mockWorld(t);
    const asked: string[] = [];
    const port = await listen(t, makeProxy(api.port, asked));
    const through = (login: string) =>
      open({
        kubeconfig: writeKubeconfig('https://127.0.0.2:1', undefined, {
          'proxy-url': `${scheme}://${login}@127.0.0.1:${port}`,
        }),
      });
    const { store, names } = await through('me:p%40ss');
    await until(() => store.completeness === 'complete');
    assert.deepEqual([names(), asked], [['a'], ['127.0.0.2:1']]);

    const { source, logged } = await through('me:hunter2');
    await until(() => source.status().lastError);
    assert.match(source.status().lastError!, /(407|Authentication failed) \(through the proxy 127/);
    assert.deepEqual(logged(/hunter2/), []);
  });
}

test('HTTPS_PROXY is followed', async (t) => {
  const { api, open } = await mockWorld(t);
  const asked: string[] = [];
  const before = process.env;
  process.env = {
    HTTPS_PROXY: `me:p%40ss@127.0.0.1:${await listen(t, PROXIES.http!(api.port, asked))}`,
  };
  t.after(() => (process.env = before));
  const { store } = await open({
    kubeconfig: writeKubeconfig('https://api.test', undefined, { 'tls-server-name': '127.0.0.1' }),
  });
  await until(() => store.completeness === 'complete');
  assert.deepEqual(asked, ['api.test:443']);
});

test('NO_PROXY is read as Go reads it', () => {
  const isDirect = (server: string, no_proxy: string) =>
    !proxyFor(new URL(`https://${server}`), { https_proxy: 'proxy:3128', no_proxy });
  const cases: [server: string, direct: string[], proxied: string[]][] = [
    [
      'api.corp.test',
      ['*', 'corp.test', '.corp.test', '*.corp.test', 'a, API.corp.test:443'],
      ['', 'orp.test', '.api.corp.test', 'corp.test:80', '0.0.0.0/0'],
    ],
    [
      '10.0.0.1:6443',
      ['10.0.0.0/8', '10.0.0.1', '10.0.0.1:6443'],
      ['10.0.0.1:443', '.0.0.1', '::/0'],
    ],
    ['[fd00::1]', ['fd00::/8', 'FD00:0::1', '[fd00::1]:443'], ['fd00::2']],
    ['localhost', [''], []],
    ['127.0.0.2', [''], []],
  ];
  for (const [server, direct, proxied] of cases) {
    assert.deepEqual(
      [...direct, ...proxied].filter((entry) => isDirect(server, entry)),
      direct,
    );
  }
  assert.equal(proxyFor(new URL('https://a.test'), { HTTP_PROXY: 'proxy' }), undefined);
  fc.assert(
    fc.property(fc.string(), fc.domain(), (junk, domain) =>
      isDirect(`api.${domain}`, `${junk},${domain}`),
    ),
    { seed: 1 },
  );
});

test('an intermediate in the CA file is trusted, and its sibling is not', async (t) => {
  const cwd = scratchFolder();
  const issue = (name: string, issuer?: string) => {
    const request = `req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=${name} -addext subjectAltName=IP:127.0.0.1 -out ${name}.crt -keyout ${name}.key`;
    const signer = issuer ? ` -CA ${issuer}.crt -CAkey ${issuer}.key` : '';
    execFileSync('openssl', (request + signer).split(' '), { cwd, stdio: 'pipe' });
    return readFileSync(join(cwd, `${name}.crt`));
  };
  issue('root');
  const [ours, sibling, cert] = [
    issue('ours', 'root'),
    issue('sibling', 'root'),
    issue('leaf', 'ours'),
  ];
  const port = await listen(t, createTlsServer({ cert, key: readFileSync(join(cwd, 'leaf.key')) }));
  const route = { server: new URL('https://127.0.0.1'), host: '127.0.0.1', port, proxy: undefined };
  const trusting = (ca: Buffer) =>
    dial(route, { ca }, [], systemClock, new AbortController().signal);
  (await trusting(ours)).destroy();
  await assert.rejects(trusting(sibling), /issuer certificate/);
});
