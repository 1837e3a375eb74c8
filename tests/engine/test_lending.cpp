// Pieces that a receiver reads from the sender's own memory.
#include "core/transports/other_process.hpp"
#include "job.hpp"

namespace pytorch_mpi::tests {
namespace {

struct Lenders {
  Job job{2, Path::kSharedMemory, 1};
  Transport& sender = *job.ranks[0].transport;
  Transport& receiver = *job.ranks[1].transport;
  std::array<std::byte, 3> sent{std::byte{1}, std::byte{2}, std::byte{3}}, received{};
  const Span from{sent.data(), sent.size()}, to{received.data(), received.size()};
  const Header header{1, 3, false, {}};

  // The receiver finds out with its first piece that it can read the sender.
  void get_acquainted() {
    sender.send(1, header, {from});
    REQUIRE(receiver.peek(0));
    receiver.release(0);
  }
};

}  // namespace

TEST_SUITE("lending, unless the system forbids reading a process's memory" *
           doctest::skip(!ProcessCard::own().is_readable())) {
  TEST_CASE_FIXTURE(Lenders, "a piece is read in place, and its sender waits for that") {
    CHECK(!sender.lend(1, header, from));
    get_acquainted();
    REQUIRE(sender.lend(1, header, from));
    sent[0] = std::byte{9};
    REQUIRE(receiver.peek(0)->is_lent);
    CHECK(receiver.fetch(0, to));
    CHECK(received == sent);
    CHECK(!sender.is_flushed(1));
    receiver.release(0);
    CHECK(sender.is_flushed(1));
  }

  TEST_CASE_FIXTURE(Lenders, "a piece that was taken back is not read, even if it had been seen") {
    get_acquainted();
    REQUIRE(sender.lend(1, header, from));
    REQUIRE(receiver.peek(0));
    sender.take_back();
    CHECK(!receiver.fetch(0, to));
    CHECK(received == decltype(received){});
    CHECK(receiver.peek(0)->was_taken_back);
  }

  TEST_CASE_FIXTURE(Lenders, "memory that the kernel cannot read is not lent") {
    get_acquainted();
    void* page = mmap(nullptr, 3, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!sender.lend(1, header, {static_cast<std::byte*>(page), 3}));
    munmap(page, 3);
  }

  TEST_CASE("a process with the right number and the wrong token is not the peer") {
    ProcessCard card = ProcessCard::own();
    ++card.token;
    CHECK(!card.is_readable());
  }
}

}  // namespace pytorch_mpi::tests
