"""For each patch, the smallest program that goes wrong without it.

Most run as the last of 2 ranks on the fake process group, where a wrong graph cannot hang a peer.
The other files of tests/patches check the values on real ranks.
"""
