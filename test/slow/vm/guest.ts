// The tests that run inside the virtual machine. Starting an agent is slow there, so each test goes
// on from where the one before left off.
import './bpf-nat.ts';
import './uplinks.ts';
import './netfilter-nat.ts';
