// Work runs the moment it is issued. Vector clocks say what a GPU could have run in another order.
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

    void join(const Clock& other) {
        for (size_t stream = 0; stream < other.ticks.size(); stream++)
            (*this)[stream] = std::max((*this)[stream], other.ticks[stream]);
    }
};

struct Stream {
    size_t index;
    int device;
    Clock clock;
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
    std::vector<Access> unfinished;

    void issue(Stream* stream) {
        stream->clock.join(host);
        stream->clock[stream->index]++;
    }

    void access(Stream* stream, const void* buffer, size_t bytes, bool writes, const char* by) {
        auto start = static_cast<const char*>(buffer);
        for (const Access& other : unfinished) {
            bool overlaps = start < other.start + other.bytes && other.start < start + bytes;
            if (overlaps && (writes || other.writes) && stream->clock[other.stream] < other.tick)
                fail(std::string("a race between ") + other.by + " and " + by);
        }
        unfinished.push_back({start, bytes, writes, by, stream->index, stream->clock[stream->index]});
    }

    void host_waits_for(const Clock& clock) {
        host.join(clock);
        std::erase_if(unfinished, [&](const Access& past) { return past.tick <= host[past.stream]; });
    }
};
