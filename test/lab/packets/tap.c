// Usage: tap DEVICE
// Sends each line of its input as an IP packet, and prints each IP packet that arrives on DEVICE.
// Packets are in hexadecimal, from the IP header on. An empty line says that it is listening.
#include <arpa/inet.h>
#include <err.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { LARGEST = 65536, RECEIVE_BUFFER = 1 << 22, IPV4_DESTINATION = 16, IPV6_DESTINATION = 24 };

static int open_socket(int domain, int type, int protocol) {
  int descriptor = socket(domain, type, protocol);
  if (descriptor < 0)
    err(1, "socket");
  return descriptor;
}

static void *print_arrivals(void *listener) {
  static unsigned char packet[LARGEST];
  for (;;) {
    struct sockaddr_ll link = {0};
    socklen_t size = sizeof(link);
    ssize_t length =
        recvfrom(*(int *)listener, packet, sizeof(packet), 0, (struct sockaddr *)&link, &size);
    if (length < 0)
      err(1, "recvfrom");
    if (link.sll_pkttype == PACKET_OUTGOING ||
        (link.sll_protocol != htons(ETH_P_IP) && link.sll_protocol != htons(ETH_P_IPV6)))
      continue;
    for (ssize_t i = 0; i < length; i++)
      printf("%02x", packet[i]);
    puts("");
  }
}

static void send_input(void) {
  int ipv4 = open_socket(AF_INET, SOCK_RAW, IPPROTO_RAW);
  int ipv6 = open_socket(AF_INET6, SOCK_RAW, IPPROTO_RAW);
  static char line[(2 * LARGEST) + 2];
  static unsigned char packet[LARGEST];
  while (fgets(line, sizeof(line), stdin)) {
    size_t length = strlen(line) / 2;
    for (size_t i = 0; i < length; i++)
      packet[i] = strtoul((char[]){line[2 * i], line[(2 * i) + 1], 0}, NULL, 16);

    struct sockaddr_in to4 = {.sin_family = AF_INET};
    struct sockaddr_in6 to6 = {.sin6_family = AF_INET6};
    memcpy(&to4.sin_addr, packet + IPV4_DESTINATION, sizeof(to4.sin_addr));
    memcpy(&to6.sin6_addr, packet + IPV6_DESTINATION, sizeof(to6.sin6_addr));
    ssize_t sent = packet[0] >> 4 == 4
                       ? sendto(ipv4, packet, length, 0, (struct sockaddr *)&to4, sizeof(to4))
                       : sendto(ipv6, packet, length, 0, (struct sockaddr *)&to6, sizeof(to6));
    if (sent < 0)
      warn("sendto");
  }
}

int main(int count, char **arguments) {
  unsigned device = count == 2 ? if_nametoindex(arguments[1]) : 0;
  if (!device)
    errx(2, "name one device that exists");

  int listener = open_socket(AF_PACKET, SOCK_DGRAM, 0);
  struct sockaddr_ll link = {
      .sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ALL), .sll_ifindex = (int)device};
  if (setsockopt(listener, SOL_SOCKET, SO_RCVBUFFORCE, &(int){RECEIVE_BUFFER}, sizeof(int)) ||
      bind(listener, (struct sockaddr *)&link, sizeof(link)))
    err(1, "cannot listen");

  setlinebuf(stdout);
  puts("");
  pthread_t printer = 0;
  if (pthread_create(&printer, NULL, print_arrivals, &listener))
    errx(1, "cannot start a thread");
  send_input();
  exit(0);
}
