// What the benchmark's C programs share.
#pragma once

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include <err.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static inline long parse_count(const char *text, long limit) {
  char *end;
  long count = strtol(text, &end, 10);
  if (*end || count < 1 || count > limit)
    errx(2, "%s is not between 1 and %ld", text, limit);
  return count;
}

// A veth hands a packet over on the sender's CPU. With every process on one CPU, elapsed time is
// therefore the CPU time of all the work, in whichever namespace it is done.
static inline void stay_on_first_cpu(void) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) < 0)
    err(1, "sched_getaffinity");
  int first = 0;
  while (!CPU_ISSET(first, &cpus))
    first++;
  CPU_ZERO(&cpus);
  CPU_SET(first, &cpus);
  if (sched_setaffinity(0, sizeof cpus, &cpus) < 0)
    err(1, "sched_setaffinity");
}

static inline long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}
