#include "transport.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CHUNK = 128 << 10 };

/* Holds one chunk on its way from one rank to another. */
typedef struct {
    atomic_bool full;
    Signature signature;
    char bytes[CHUNK];
} Mailbox;

typedef struct Shared {
    atomic_uint joined;
    int cards[MAX_RANKS];
    atomic_uint bells[MAX_RANKS]; /* rung whenever a rank may be able to move on */
    Mailbox mailboxes[LANES][MAX_RANKS][MAX_RANKS];
} Shared;

/* What a unique id holds. The inode tells the file from a later one with the same descriptor. */
typedef struct {
    pid_t process;
    int descriptor;
    dev_t filesystem;
    ino_t inode;
} Address;

static void ring(atomic_uint *bell) {
    atomic_fetch_add(bell, 1);
    syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void sleep_while(atomic_uint *bell, unsigned value) {
    syscall(SYS_futex, bell, FUTEX_WAIT, value, NULL, NULL, 0);
}

bool transport_create_id(UniqueId *id) {
    int descriptor = memfd_create("nccl-stand-in", MFD_CLOEXEC);
    struct stat file;
    if (descriptor < 0)
        return false;
    if (ftruncate(descriptor, sizeof(Shared)) != 0 || fstat(descriptor, &file) != 0) {
        close(descriptor);
        return false;
    }
    Address address = {getpid(), descriptor, file.st_dev, file.st_ino};
    memset(id, 0, sizeof *id);
    memcpy(id, &address, sizeof address);
    return true;
}

static Address address_in(const UniqueId *id) {
    Address address;
    memcpy(&address, id, sizeof address);
    return address;
}

static bool is_file_at(Address address, const struct stat *file) {
    return file->st_dev == address.filesystem && file->st_ino == address.inode;
}

void transport_discard_id(const UniqueId *id) {
    Address address = address_in(id);
    struct stat file;
    if (address.process == getpid() && fstat(address.descriptor, &file) == 0 && is_file_at(address, &file))
        close(address.descriptor);
}

static Shared *map_shared(Address address) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)address.process, address.descriptor);
    struct stat file;
    if (stat(path, &file) != 0 || !is_file_at(address, &file))
        return NULL;
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return NULL;
    Shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return shared == MAP_FAILED ? NULL : shared;
}

JoinResult transport_join(Transport *transport, const UniqueId *id, int rank, int size, int card) {
    Shared *shared = map_shared(address_in(id));
    if (!shared)
        return UNKNOWN_ID;
    transport->shared = shared;
    transport->rank = rank;
    transport->size = size;
    shared->cards[rank] = card;
    ring(&shared->joined);
    for (unsigned joined; (joined = shared->joined) < (unsigned)size;)
        sleep_while(&shared->joined, joined);
    transport_discard_id(id);

    for (int a = 0; a < size; a++) {
        for (int b = 0; b < a; b++) {
            if (shared->cards[a] == shared->cards[b]) {
                transport_leave(transport);
                return SHARED_CARD;
            }
        }
    }
    return JOINED;
}

void transport_leave(Transport *transport) { munmap(transport->shared, sizeof(Shared)); }

void transport_abort(Transport *transport) {
    transport->aborted = true;
    ring(&transport->shared->bells[transport->rank]);
}

/* Takes one step of a message, if its mailbox allows. Returns whether it did. */
static bool step(Transport *transport, Lane lane, Message *message) {
    int rank = transport->rank, peer = message->peer;
    Mailbox *box = message->outgoing ? &transport->shared->mailboxes[lane][rank][peer]
                                     : &transport->shared->mailboxes[lane][peer][rank];
    if (message->state == STALLED || box->full == message->outgoing)
        return false;
    if (message->state == AWAITING_RECEIPT) {
        message->state = ENDED;
        return true;
    }
    if (!message->outgoing && memcmp(&box->signature, &message->signature, sizeof(Signature)) != 0) {
        fprintf(stderr, "GPU stand-in: rank %d stalls: its NCCL call does not match rank %d's\n", rank, peer);
        message->state = STALLED;
        return false;
    }

    size_t size = message->size < CHUNK ? message->size : CHUNK;
    if (size) {
        if (message->outgoing)
            memcpy(box->bytes, message->bytes, size);
        else
            memcpy(message->bytes, box->bytes, size);
        message->bytes += size;
        message->size -= size;
    }
    if (message->outgoing)
        box->signature = message->signature;
    box->full = message->outgoing;
    ring(&transport->shared->bells[peer]);
    if (message->size == 0)
        message->state = message->outgoing && lane == POINT_TO_POINT_LANE ? AWAITING_RECEIPT : ENDED;
    return true;
}

bool transport_move(Transport *transport, Lane lane, Message *messages, size_t count) {
    atomic_uint *bell = &transport->shared->bells[transport->rank];
    for (;;) {
        unsigned rings = *bell;
        if (transport->aborted)
            return false;
        bool mailbox_taken[2][MAX_RANKS] = {{false}};
        bool moved = false, finished = true;
        for (Message *message = messages; message < messages + count; message++) {
            bool *taken = &mailbox_taken[message->outgoing][message->peer];
            if (message->state == ENDED || *taken)
                continue;
            moved |= step(transport, lane, message);
            if (message->state != ENDED) {
                *taken = true;
                finished = false;
            }
        }
        if (finished)
            return true;
        if (!moved)
            sleep_while(bell, rings);
    }
}
