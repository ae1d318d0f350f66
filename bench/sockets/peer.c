// Usage: peer serve ADDRESS PORT LETTER    answers each one-byte request with the letter
//        peer MODE ADDRESS PORT TRIALS     prints nanoseconds for one operation, in each trial
//        peer await ADDRESS PORT LETTER    prints the time once the server with the letter answers
//
// MODE is round-trip, connect (with one request, and closed by a reset), stream (64 KiB) or query
// (one datagram and its answer, on a new socket).
#include "../tool.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static const long long TRIAL_NS = 5000000, LONGEST_WAIT_NS = 900000000000;
enum { LONGEST_RUN_SECONDS = 30 };
static char block[1 << 16];
static struct sockaddr_in server = {.sin_family = AF_INET};

static int new_socket(void) {
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  struct linger reset_on_close = {.l_onoff = 1};
  if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset_on_close, sizeof reset_on_close) < 0)
    err(1, "socket");
  return fd;
}

static bool dial(int fd) { return connect(fd, (struct sockaddr *)&server, sizeof server) == 0; }

// Returns the server's letter, or zero.
static char ask(int fd) {
  char letter = 0;
  if (send(fd, "?", 1, MSG_NOSIGNAL) != 1 || read(fd, &letter, 1) != 1)
    return 0;
  return letter;
}

static void *serve_datagrams(void *bound) {
  for (int fd = *(int *)bound;;) {
    char request;
    struct sockaddr_in client;
    socklen_t size = sizeof client;
    if (recvfrom(fd, &request, 1, 0, (struct sockaddr *)&client, &size) != 1)
      return NULL;
    sendto(fd, &request, 1, 0, (struct sockaddr *)&client, size);
  }
}

static void serve(char letter) {
  pthread_t thread;
  int datagrams = socket(AF_INET, SOCK_DGRAM, 0);
  if (datagrams < 0 || bind(datagrams, (struct sockaddr *)&server, sizeof server) < 0 ||
      pthread_create(&thread, NULL, serve_datagrams, &datagrams))
    err(1, "serve UDP");
  int listener = new_socket();
  if (bind(listener, (struct sockaddr *)&server, sizeof server) < 0 || listen(listener, 128) < 0)
    err(1, "listen");
  puts("ready");
  for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd))
    while (read(fd, block, sizeof block) > 0)
      if (block[0] == '?')
        send(fd, &letter, 1, MSG_NOSIGNAL);
  err(1, "accept");
}

static bool round_trip(int held) { return ask(held); }

static bool stream(int held) {
  return send(held, block, sizeof block, MSG_NOSIGNAL) == sizeof block;
}

static bool connect_once(int held __attribute__((unused))) {
  int fd = new_socket();
  bool answered = dial(fd) && ask(fd);
  close(fd);
  return answered;
}

static bool query(int held __attribute__((unused))) {
  int fd = socket(AF_INET, SOCK_DGRAM, 0);
  if (fd < 0)
    err(1, "socket");
  bool answered = dial(fd) && ask(fd);
  close(fd);
  return answered;
}

static void time_trials(bool (*operation)(int held), long trials) {
  alarm(LONGEST_RUN_SECONDS); // A datagram may be lost.
  int held = operation == connect_once || operation == query ? -1 : new_socket();
  if (held >= 0 && !dial(held))
    err(1, "connect");
  for (long trial = 0; trial < trials; trial++) {
    long long start = now(), count = 0;
    for (; count == 0 || now() - start < TRIAL_NS; count++)
      if (!operation(held))
        err(1, "a request failed");
    printf("%lld\n", (now() - start) / count);
  }
}

// Pauses grow with the wait, so that polling blurs the result by 1% and leaves the CPUs alone.
static void await(char letter) {
  struct timeval patience = {.tv_usec = 20000};
  puts("ready");
  for (long long start = now(); now() - start < LONGEST_WAIT_NS;) {
    int fd = new_socket();
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (dial(fd) && ask(fd) == letter) {
      printf("answered at %lld\n", now());
      return;
    }
    close(fd);
    usleep(200 + (now() - start) / 100000);
  }
  errx(1, "no answer");
}

int main(int argc, char **argv) {
  if (argc != 5 || inet_pton(AF_INET, argv[2], &server.sin_addr) != 1)
    errx(2, "usage: peer serve|await|round-trip|connect|stream|query ADDRESS PORT LETTER|TRIALS");
  server.sin_port = htons(parse_count(argv[3], 0xffff));
  setlinebuf(stdout);
  stay_on_first_cpu();

  const char *mode = argv[1];
  if (strcmp(mode, "serve") == 0)
    serve(argv[4][0]);
  else if (strcmp(mode, "await") == 0)
    await(argv[4][0]);
  else if (strcmp(mode, "connect") == 0)
    time_trials(connect_once, parse_count(argv[4], 100));
  else if (strcmp(mode, "query") == 0)
    time_trials(query, parse_count(argv[4], 100));
  else
    time_trials(strcmp(mode, "stream") == 0 ? stream : round_trip, parse_count(argv[4], 100));
  return 0;
}
