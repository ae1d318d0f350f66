// Netfilter NAT: BPF selects the backend, and one nftables table translates.
import './netfilter-nat/tags.ts';
import './netfilter-nat/fallback.ts';
import './netfilter-nat/repair.ts';
