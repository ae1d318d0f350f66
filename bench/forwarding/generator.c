// Usage: generator DEVICE FRAME_BYTES PACKETS BURSTS < frames
//
// Sends the frames on standard input in turn, PACKETS to a burst, and prints each burst's duration
// in nanoseconds.
#include "../tool.h"

#include <errno.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <sys/socket.h>

enum { MAX_FRAMES = 1 << 20, MAX_FRAME_BYTES = 128, BATCH = 64 };

static char bytes[MAX_FRAMES * MAX_FRAME_BYTES];
static struct iovec frames[MAX_FRAMES];
static struct mmsghdr messages[MAX_FRAMES];

static long read_frames(long frame_bytes) {
  long count = (long)fread(bytes, frame_bytes, MAX_FRAMES, stdin);
  if (count == 0)
    errx(2, "there is no frame on standard input");
  for (long i = 0; i < count; i++) {
    frames[i] = (struct iovec){.iov_base = bytes + i * frame_bytes, .iov_len = frame_bytes};
    messages[i].msg_hdr = (struct msghdr){.msg_iov = &frames[i], .msg_iovlen = 1};
  }
  return count;
}

static int open_device(const char *name) {
  struct sockaddr_ll device = {.sll_family = AF_PACKET, .sll_ifindex = (int)if_nametoindex(name)};
  if (device.sll_ifindex == 0)
    err(1, "%s", name);
  int fd = socket(AF_PACKET, SOCK_RAW, 0);
  if (fd < 0 || bind(fd, (struct sockaddr *)&device, sizeof device) < 0)
    err(1, "packet socket");
  return fd;
}

static long least(long a, long b) { return a < b ? a : b; }

static void send_burst(int fd, long frame_count, long packets) {
  for (long sent = 0, refused = 0; sent < packets;) {
    long first = sent % frame_count;
    int batch =
        sendmmsg(fd, &messages[first], least(BATCH, least(frame_count - first, packets - sent)), 0);
    if (batch > 0)
      sent += batch;
    else if (errno == ENOBUFS && ++refused < packets)
      sched_yield(); // The far side has been left to ksoftirqd, and its ring is full.
    else
      err(1, "sendmmsg");
  }
}

int main(int argc, char **argv) {
  if (argc != 5)
    errx(2, "usage: generator DEVICE FRAME_BYTES PACKETS BURSTS < frames");
  long frame_count = read_frames(parse_count(argv[2], MAX_FRAME_BYTES));
  long packets = parse_count(argv[3], 10000000);
  long bursts = parse_count(argv[4], 100);
  int fd = open_device(argv[1]);
  stay_on_first_cpu();

  for (long burst = 0; burst < bursts; burst++) {
    long long start = now();
    send_burst(fd, frame_count, packets);
    printf("%lld\n", now() - start);
  }
  return 0;
}
