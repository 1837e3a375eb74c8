// Sends and receives.
#include "core/executor/mailbox.hpp"
#include "job.hpp"

namespace pytorch_mpi::tests {
namespace {

constexpr size_t kPieceWords = 16;

struct WordsTransfer final : Transfer {
  WordsTransfer(bool is_send, int peer, int tag, Words its_words)
      : Transfer({is_send, peer, tag, its_words.size() * sizeof(Word), kBytes, kPatience,
                  [this] { return Span{reinterpret_cast<std::byte*>(words.data()), bytes}; }},
                 {}),
        words(std::move(its_words)) {}

  Words words;
  bool has_ended = false;
};
using Posted = std::shared_ptr<WordsTransfer>;

struct PostOffice {
  PostOffice(int size, unsigned seed) : job(size, Path::kNetwork, seed), random(seed) {
    if (seed % 3 == 0) device = std::make_shared<LateDevice>();
    for (Rank& rank : job.ranks) {
      mailboxes.emplace_back(rank.members, *rank.transport, kPieceWords * sizeof(Word), nullptr);
    }
  }

  Posted post(int rank, bool is_send, int peer, int tag, Words words) {
    const auto transfer = std::make_shared<WordsTransfer>(is_send, peer, tag, std::move(words));
    transfer->device = device;  // Its mask cancels out, since both ends have one.
    mailboxes[rank].post(transfer);
    return transfer;
  }
  bool poll(int rank) {
    bool moved = device && device->advance();
    moved |= mailboxes[rank].poll();
    for (const auto& ended : mailboxes[rank].take_ended()) {
      static_cast<WordsTransfer&>(*ended).has_ended = true;
    }
    return moved;
  }
  void poll_some(int times) {
    while (times--) poll(random() % mailboxes.size());
  }
  void settle() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (size_t rank = 0; rank < mailboxes.size(); ++rank) moved |= poll(rank);
    }
  }
  // Returns whether it was still under way. Its memory is then freed, for AddressSanitizer.
  bool time_out(int rank, const Posted& transfer) {
    if (transfer->has_ended) return false;
    Deadline passed(job.ranks[rank].members, {});
    mailboxes[rank].check(transfer, passed);
    transfer->words = Words();
    REQUIRE(transfer->error);
    return true;
  }

  Job job;
  std::minstd_rand random;
  std::shared_ptr<LateDevice> device;  // Of every transfer, with every third seed.
  std::deque<Mailbox> mailboxes;
};

Words counting_from(Word first, size_t length) {
  Words words(length);
  std::iota(words.begin(), words.end(), first);
  return words;
}

}  // namespace

TEST_CASE("transfers match by peer and tag, in the order of the calls") {
  for (unsigned seed = 1; seed <= 20; ++seed) {
    const int size = 2 + seed % 4;
    PostOffice office(size, seed);
    auto& random = office.random;
    std::vector<std::function<void()>> later;
    std::vector<std::pair<Posted, Words>> receives;
    for (Word number = 0; number < 100; ++number) {
      const int from = random() % size, to = random() % size, tag = random() % 3 - 1;
      const Words words = counting_from(number << 16, random() % 2 ? random() % 80 : random() % 4);
      office.post(from, true, to, tag, words);
      later.push_back([&, from, to, tag, words] {
        receives.emplace_back(office.post(to, false, from, tag, Words(words.size())), words);
      });
      if (random() % 8 == 0) {
        for (const auto& receive : std::exchange(later, {})) receive();
      }
      office.poll_some(random() % 6);
    }
    for (const auto& receive : later) receive();
    office.settle();
    for (const auto& [receive, words] : receives) {
      REQUIRE((receive->has_ended && !receive->error && receive->words == words));
    }
    for (const Mailbox& mailbox : office.mailboxes) CHECK(mailbox.is_idle());
  }
}

TEST_CASE("a send that times out at any step and is tried again arrives once, or is an error") {
  for (int polls = 0; polls < 80; ++polls) {
    INFO("after ", polls, " polls");
    PostOffice office(2, polls + 1);
    const Words first = counting_from(1, 6 * kPieceWords),
                second = counting_from(1000, first.size());
    const Posted send = office.post(0, true, 1, 0, first);
    Posted receive = office.post(1, false, polls % 2 ? 0 : kAnySource, 0, Words(first.size()));
    office.poll_some(polls);
    const bool was_withdrawn = office.time_out(0, send);
    if (was_withdrawn) office.post(0, true, 1, 0, second);
    office.settle();
    REQUIRE(receive->has_ended);
    if (receive->error) {
      REQUIRE(was_withdrawn);
      receive = office.post(1, false, 0, 0, Words(first.size()));
      office.settle();
    }
    CHECK(receive->words == (was_withdrawn ? second : first));
    const Posted spare = office.post(1, false, 0, 0, Words(first.size()));
    office.settle();
    CHECK(!spare->has_ended);
  }
}

TEST_CASE("a receive that times out at any step is not written to, and strands no sender") {
  for (int polls = 0; polls < 80; ++polls) {
    INFO("after ", polls, " polls");
    PostOffice office(2, polls + 1);
    const Words words = counting_from(1, 6 * kPieceWords);
    const Posted send = office.post(0, true, 1, 0, words);
    const Posted receive = office.post(1, false, 0, 0, Words(words.size()));
    office.poll_some(polls);
    if (!office.time_out(1, receive)) CHECK(receive->words == words);
    const Posted again = office.post(1, false, 0, 0, Words(words.size()));
    office.settle();
    CHECK(send->has_ended);
    // The message reaches one of the two, or someone learns that it is lost.
    if (receive->error && !send->error) CHECK(again->has_ended);
    if (again->has_ended && !again->error) CHECK(again->words == words);
  }
}

TEST_CASE("a send's pieces travel as frames if it has a codec") {
  Job job(2, Path::kNetwork, 1);
  Mailbox sender(job.ranks[0].members, *job.ranks[0].transport, 4096, nullptr);
  Mailbox receiver(job.ranks[1].members, *job.ranks[1].transport, 4096, nullptr);
  const auto send = std::make_shared<WordsTransfer>(true, 1, 0, counting_from(1, 2500));
  const auto receive = std::make_shared<WordsTransfer>(false, 0, 0, Words(2500));
  send->coding = {Codec::kLossless, sizeof(Word)};
  sender.post(send);
  receiver.post(receive);
  while (sender.poll() + receiver.poll()) {
  }
  CHECK(receive->words == send->words);
  CHECK(job.network.link(0, 1).bytes < send->bytes / 2);
}

TEST_CASE("a long transfer does not hold up a later one") {
  PostOffice office(2, 1);
  Posted receives[2];
  for (const int tag : {0, 1}) {
    const Words words((tag == 0 ? 1000 : 3) * kPieceWords);
    office.post(0, true, 1, tag, words);
    receives[tag] = office.post(1, false, 0, tag, words);
  }
  office.poll_some(200);
  CHECK(receives[1]->has_ended);
  CHECK(!receives[0]->has_ended);
}

TEST_CASE("small sends wait for credit, and go on as they are received") {
  PostOffice office(2, 1);
  constexpr size_t kAhead = kLongestBacklog / backlog_of(sizeof(Word)), kCount = 2 * kAhead;
  std::vector<Posted> sends;
  for (Word number = 0; number < kCount; ++number)
    sends.push_back(office.post(0, true, 1, 0, {number}));
  office.settle();
  CHECK(sends[kAhead - 1]->has_ended);
  for (Word number = 0; number < kCount; ++number) {
    if (number < kAhead) REQUIRE(!sends[kAhead + number]->has_ended);
    const Posted receive = office.post(1, false, 0, 0, Words(1));
    office.settle();
    REQUIRE(receive->words == Words{number});
    if (number < kAhead) REQUIRE(sends[kAhead + number]->has_ended);
  }
}

TEST_CASE("a message that is too long is an error, and writes nothing") {
  for (const size_t length : {size_t{3}, 5 * kPieceWords}) {
    PostOffice office(2, 1);
    office.post(0, true, 1, 0, counting_from(1, length));
    const Posted receive = office.post(1, false, 0, 0, Words(length - 1));
    office.settle();
    CHECK(receive->error);
    CHECK(receive->words == Words(length - 1));
  }
}

}  // namespace pytorch_mpi::tests
