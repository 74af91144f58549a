#pragma once

#include <atomic>
#include <functional>
#include <thread>

namespace ovbench {

using Job = std::function<void()>;

struct Threads {
    size_t count;
    std::function<void(const Job&)> run_on_each;

    // They take tasks as they get free, so a core that is busy with something else delays nothing.
    template <class Task>
    void share(size_t tasks, bool is_worthwhile, const Task& task) const {
        std::atomic<size_t> next{0};
        const auto work = [&] {
            for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) task(index);
        };
        is_worthwhile&& tasks > 1 && count > 1 ? run_on_each(std::ref(work)) : work();
    }
};

// Threads that stay together for the many short jobs of one operation. A pool would wake them for each.
// The first to come leads, and never waits for one that has not come.
class Team {
public:
    template <class Lead>
    void join(size_t count, const Lead& lead) {
        if (has_leader_.exchange(true)) return help();
        struct Dismissal {
            std::atomic<bool>& is_over;
            ~Dismissal() { is_over = true; }
        } dismissal{is_over_};
        lead(Threads{count, [this](const Job& job) { run(job); }});
    }

private:
    void run(const Job& job) {
        job_ = &job;
        ++started_;
        job();
        job_ = nullptr;
        wait([&] { return !helping_; });
    }

    void help() {
        for (size_t seen = 0; wait([&] { return started_ != seen || is_over_; }), !is_over_; --helping_) {
            seen = started_;
            ++helping_;
            if (const Job* job = job_) (*job)();
        }
    }

    template <class Condition>
    static void wait(const Condition& holds) {
        constexpr size_t kSpins = 4096;  // After these, the thread that is awaited may need this very core.
        for (size_t spins = 0; !holds(); ++spins) {
            if (spins > kSpins) std::this_thread::yield();
#if defined(__x86_64__)
            __builtin_ia32_pause();
#endif
        }
    }

    std::atomic<const Job*> job_{nullptr};
    std::atomic<size_t> started_{0};
    std::atomic<bool> has_leader_{false}, is_over_{false};
    alignas(64) std::atomic<size_t> helping_{0};
};

}  // namespace ovbench
