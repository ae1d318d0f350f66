import type { Datapath } from '../loader/datapath.ts';
import { type Device, DeviceFlags } from '../maps/layout.gen.ts';

/** Whether every device that traffic from outside can arrive on has both of its tc programs. */
export async function areUplinksHooked(
  datapath: Pick<Datapath, 'tables' | 'status'>,
): Promise<boolean> {
  const { attached, faults, hooks } = datapath.status();
  if (!attached || faults.length === 0) return attached;
  // The fault may be on one pod's device, which is no reason to take the node out of a balancer.
  const isHooked = (ifindex: number): boolean =>
    ['ingress', 'egress'].every((point) =>
      hooks.some((hook) => hook.target === ifindex && hook.point === point),
    );
  const devices = await datapath.tables.devices.dump();
  return devices.every(({ key, value }) => !facesOutside(value) || isHooked(key.ifindex));
}

/** A bridge port with no peer in another namespace is a NIC, as on a node whose uplink is bridged. */
function facesOutside({ flags, peerNetns }: Device): boolean {
  const isBridgedNic = (flags & DeviceFlags.BRIDGE_PORT) !== 0 && peerNetns < 0;
  return (flags & DeviceFlags.UPLINK) !== 0 || isBridgedNic;
}
