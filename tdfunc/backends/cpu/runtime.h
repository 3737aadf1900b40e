// Threads, signals and calls of Python.
//
// `run(tensors, workspace, host, python)` takes the addresses of the inputs and then the outputs. It is called with the
// GIL and releases it. It returns a `Status`, or one more than the number of the check that has failed.
#include <time.h>

#define TD_KERNEL __attribute__((noinline, visibility("hidden"))) int
#define TD_TRY(...) if (int status = (__VA_ARGS__)) return status
#define TD_CHECK(kernel, first_check) if (int failed = (kernel)) return first_check + 1 + __builtin_ctz(failed)

namespace td {

enum Status { DONE = 0, PYTHON_RAISED = -1, FAILED_IN_SHARE = -2, STOPPED = -3 };

// Functions of the running process, so that a library is linked to nothing. The threads are those of torch's OpenMP.
struct Host {
  void* (*release_gil)();
  void (*take_gil)(void* thread_state);
  int (*check_signals)();
  void* (*call_function)(void* function, const char* format, ...);
  void (*drop_reference)(void* object);
  void (*parallel)(void (*function)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();
};

TD_INLINE int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// One call of `run`. Only the calling thread may use it.
struct Call {
  Host* host;
  void *python, *thread_state;
  int64_t signals_seen_at = 0;

  Call(Host* host, void* python) : host(host), python(python), thread_state(host->release_gil()) {}
  ~Call() { host->take_gil(thread_state); }

  TD_NOINLINE int run_in_python(int number, void** addresses) {
    host->take_gil(thread_state);
    void* result = host->call_function(python, "iK", number, (unsigned long long)addresses);
    if (result) host->drop_reference(result);
    host->release_gil();
    return result ? DONE : PYTHON_RAISED;
  }

  // Lets Python's signal handlers run, ten times a second.
  TD_NOINLINE int see_to_signals() {
    const int64_t now = nanoseconds();
    if (!signals_seen_at) signals_seen_at = now;
    if (now - signals_seen_at < 100000000) return DONE;
    host->take_gil(thread_state);
    const int raised = host->check_signals();
    host->release_gil();
    signals_seen_at = nanoseconds();
    return raised ? PYTHON_RAISED : DONE;
  }

  // Calls `kernel(begin, end)` for each thread's range of the jobs.
  template <class Kernel> int in_threads(int threads, int64_t jobs, Kernel kernel) {
    return in_threads(threads, jobs, [](void* each, int64_t a, int64_t b) { return (*(Kernel*)each)(a, b); }, &kernel);
  }
  TD_NOINLINE int in_threads(int threads, int64_t jobs, int (*run)(void*, int64_t, int64_t), void* kernel) {
    int failed = 0;
    auto part = [&] {
      const int64_t number = host->thread_number(), size = host->team_size();
      if (int own = run(kernel, jobs * number / size, jobs * (number + 1) / size)) __atomic_or_fetch(&failed, own, __ATOMIC_RELAXED);
    };
    host->parallel([](void* each) { (*(decltype(part)*)each)(); }, &part, threads, 0);
    return failed;
  }
};

// What one thread knows. Number 0 is the calling one.
struct Thread {
  Call& call;
  int number = 0;
  int64_t share = 0, work = 0;
  // The first share that has failed, in the high bits, with its status. Later shares give up.
  int64_t* first_failure = nullptr;

  explicit Thread(Call& call) : call(call) {}

  TD_METHOD int worked(int64_t amount) { return (work += amount) < 1 << 22 ? DONE : look_up(); }
  TD_NOINLINE int look_up() {
    work = 0;
    if (first_failure && __atomic_load_n(first_failure, __ATOMIC_RELAXED) >> 32 < share) return STOPPED;
    return number == 0 ? call.see_to_signals() : DONE;
  }

  // Calls `body(thread)` for each share. The status is that of the first share that fails, however they are timed.
  template <class Body> int in_shares(int threads, int64_t shares, Body body) {
    return in_shares(threads, shares, [](void* each, Thread& thread) { return (*(Body*)each)(thread); }, &body);
  }
  TD_NOINLINE int in_shares(int threads, int64_t shares, int (*run)(void*, Thread&), void* body) {
    if (threads == 1 || shares == 1) {
      int status = DONE;
      for (share = 0; share < shares && !status; share++) status = run(body, *this);
      return status;
    }
    int64_t failure = shares << 32, next = 1, busy = 0;
    auto note = [&](int64_t share, int status) {
      const int64_t own = (status == PYTHON_RAISED ? -1 : share) * (1ll << 32) + uint32_t(status);
      int64_t old = __atomic_load_n(&failure, __ATOMIC_RELAXED);
      while (status && own < old && !__atomic_compare_exchange_n(&failure, &old, own, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    };
    auto part = [&] {
      Thread thread(call);
      thread.number = call.host->thread_number(), thread.first_failure = &failure;
      if (thread.number >= shares) return;  // it has no part of the workspace
      __atomic_add_fetch(&busy, 1, __ATOMIC_SEQ_CST);
      if (thread.number) thread.share = __atomic_fetch_add(&next, 1, __ATOMIC_SEQ_CST);
      while (thread.share < __atomic_load_n(&failure, __ATOMIC_RELAXED) >> 32) {
        note(thread.share, run(body, thread));
        thread.share = __atomic_fetch_add(&next, 1, __ATOMIC_SEQ_CST);
      }
      __atomic_sub_fetch(&busy, 1, __ATOMIC_SEQ_CST);
      // The calling thread sees to signals until the others are done.
      for (const int64_t start = nanoseconds(); !thread.number && __atomic_load_n(&busy, __ATOMIC_SEQ_CST);) {
        const timespec pause = {0, 50000};
        if (nanoseconds() - start > 1000000) nanosleep(&pause, nullptr);
        if (__atomic_load_n(&failure, __ATOMIC_RELAXED) >= 0) note(0, call.see_to_signals());
      }
    };
    call.host->parallel([](void* each) { (*(decltype(part)*)each)(); }, &part, threads, 0);
    return int32_t(failure);
  }
};

}  // namespace td
