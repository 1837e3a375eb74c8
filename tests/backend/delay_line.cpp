// Usage: delay_line MICROSECONDS TAP TAP [TAP TAP]...
// Makes each pair of tap devices, and passes their frames across after that delay, since many
// kernels are built without netem. Frames keep their offloads, so a segment of 64 KiB is one frame.
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <string>
#include <tuple>
#include <vector>

using Clock = std::chrono::steady_clock;

struct Frame {
  Clock::time_point due;
  int destination;
  std::string bytes;
};

int make_tap(const char* name) {
  ifreq request{};
  std::strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (ioctl(tap, TUNSETIFF, &request) == 0 &&
      ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) == 0)
    return tap;
  std::perror("delay_line needs /dev/net/tun");
  std::exit(1);
}

int main(int count, char** arguments) {
  const std::chrono::microseconds delay(std::stol(arguments[1]));
  std::vector<pollfd> taps;
  for (int i = 2; i < count; ++i) taps.push_back({make_tap(arguments[i]), POLLIN, 0});
  // Ranks that spin should not lengthen the delay. In a user namespace the first may be refused.
  const sched_param urgent{1};
  sched_setscheduler(0, SCHED_FIFO, &urgent);
  prctl(PR_SET_TIMERSLACK, 1);

  std::deque<Frame> line;
  for (static char buffer[1 << 17];;) {
    for (; !line.empty() && line.front().due <= Clock::now(); line.pop_front())
      std::ignore = write(line[0].destination, line[0].bytes.data(), line[0].bytes.size());
    const long left = line.empty() ? 0 : std::max(0L, (line.front().due - Clock::now()).count());
    const timespec patience{left / 1'000'000'000, left % 1'000'000'000};
    ppoll(taps.data(), taps.size(), line.empty() ? nullptr : &patience, nullptr);
    for (size_t i = 0; i < taps.size(); ++i) {
      if (taps[i].revents & POLLERR) return 0;  // Its host has gone.
      for (ssize_t bytes; taps[i].revents && (bytes = read(taps[i].fd, buffer, sizeof buffer)) > 0;)
        line.push_back({Clock::now() + delay, taps[i ^ 1].fd, std::string(buffer, bytes)});
    }
  }
}
