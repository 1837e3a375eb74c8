#include "group/callback_thread.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>

#include "group/threads.hpp"

namespace pytorch_mpi {

void SettledTransfers::finish() {
  for (auto& handle : handles) {
    handle->run_callbacks();
    Work::retire(std::move(handle));
  }
  while_tensors_are_freed.clear();
}

struct CallbackThread::Inbox {
  void serve() {
    pthread_setname_np(pthread_self(), "mpi callbacks");
    for (;;) {
      std::unique_lock lock(mutex);
      has_news.wait(lock, [&] { return is_closed || !waiting.empty(); });
      if (waiting.empty()) return;
      SettledTransfers next = std::move(waiting.front());
      waiting.pop_front();
      lock.unlock();
      next.finish();
    }
  }

  std::mutex mutex;
  std::condition_variable has_news;
  std::deque<SettledTransfers> waiting;
  bool is_closed = false;
};

CallbackThread::CallbackThread(const Settings& settings) : inbox_(std::make_shared<Inbox>()) {
  start_thread(settings, [inbox = inbox_] { inbox->serve(); });
}

CallbackThread::~CallbackThread() {
  const std::lock_guard lock(inbox_->mutex);
  inbox_->is_closed = true;
  inbox_->has_news.notify_one();
}

void CallbackThread::finish(SettledTransfers transfers) {
  const std::lock_guard lock(inbox_->mutex);
  inbox_->waiting.push_back(std::move(transfers));
  inbox_->has_news.notify_one();
}

}  // namespace pytorch_mpi
