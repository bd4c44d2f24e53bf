"""The journal, through which every small commit goes. It works as SQLite's write-ahead log does.

    append.py      a commit takes its offsets and writes one entry, under the *write lock*
    sync.py        whoever waits first syncs the file for everyone, under the *sync lock*
    read.py        readers get a lane's newest frames from here, with no lock
    checkpoint.py  entries move into the lanes' page files, under the *checkpoint lock*

The file is a ring. Three marks in `live` go round it, in this order:

    START <= what is synced <= HEAD

Once half of the ring is in use, a checkpoint empties that half while writers go on in the other.

Rules:

- A lane's messages are its page files, and then those of its entries that continue them.
- A lane takes entries only while its word in `ENDS` is set. That is done once its files are on
  disk, and undone before anything else is written to them.
- A checkpoint syncs the lanes, and then a header with the new start. Only then does `START` move.
- A failed sync is not just retried. What it should have covered is first written again.
- Death, an interrupt and an error all leave a word set, by which the next holder of a lock knows.
- Locks are taken in this order: checkpoint, sync, write.
"""
