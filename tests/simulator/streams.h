// Work runs the moment it is issued. Vector clocks say what a GPU could have run in another order, and
// what it would not have finished yet.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

// For each stream, how much of its work is known to be done.
struct Clock {
    std::vector<unsigned long> ticks;

    unsigned long& operator[](size_t stream) {
        if (ticks.size() <= stream) ticks.resize(stream + 1);
        return ticks[stream];
    }

    bool covers(const Clock& other) const {
        for (size_t stream = 0; stream < other.ticks.size(); stream++)
            if (other.ticks[stream] > (stream < ticks.size() ? ticks[stream] : 0)) return false;
        return true;
    }

    void join(const Clock& other) {
        for (size_t stream = 0; stream < other.ticks.size(); stream++)
            (*this)[stream] = std::max((*this)[stream], other.ticks[stream]);
    }
};

struct Stream {
    size_t index;
    int device;
    Clock clock;
    bool has_kernels = false;
    size_t copied = 0;
};

// A kernel's buffer has no known length, so it counts as its first byte.
struct Access {
    const char* start;
    size_t bytes;
    bool writes;
    const char* by;
    size_t stream;
    unsigned long tick;
};

[[noreturn]] void fail(const std::string& reason) {
    fprintf(stderr, "simulator: %s\n", reason.c_str());
    abort();
}

struct Order {
    // What the host has waited for, and so precedes all that it issues later.
    Clock host;
    // All that has been issued, and the part of it whose events have finished.
    Clock issued, finished;

    void issue(Stream* stream) {
        stream->clock.join(host);
        issued[stream->index] = ++stream->clock[stream->index];
    }

    // Takes the earlier accesses to the same allocation.
    void access(std::vector<Access>& earlier, Stream* stream, const char* start, size_t bytes, bool writes,
                const char* by) {
        std::erase_if(earlier, [&](const Access& past) { return past.tick <= host[past.stream]; });
        for (const Access& other : earlier) {
            bool overlaps = start < other.start + other.bytes && other.start < start + bytes;
            if (overlaps && (writes || other.writes) && stream->clock[other.stream] < other.tick)
                fail(std::string("a race between ") + other.by + " and " + by);
        }
        earlier.push_back({start, bytes, writes, by, stream->index, stream->clock[stream->index]});
    }
};
