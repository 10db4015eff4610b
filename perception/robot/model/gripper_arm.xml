<mujoco model="built-in arm with a gripper">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="1" armature="0.02"/>
    <geom type="capsule" rgba="0.85 0.85 0.88 1" density="600"/>
    <position kp="150" kv="6" inheritrange="1" forcerange="-25 25"/>
    <default class="finger">
      <joint type="slide" range="0 0.06" damping="20" armature="0.2"/>
      <geom type="box" size="0.012 0.004 0.04" rgba="0.2 0.2 0.22 1"/>
    </default>
  </default>
  <worldbody>
    <geom type="cylinder" pos="0 0 0.03" size="0.06 0.03" rgba="0.2 0.2 0.22 1"/>
    <body pos="0 0 0.06" gravcomp="1">
      <joint name="pan" axis="0 0 1" range="-1.6 1.6"/>
      <geom type="cylinder" pos="0 0 0.06" size="0.04 0.055"/>
      <body pos="0 0 0.12" gravcomp="1">
        <joint name="shoulder" range="-0.9 1.5"/>
        <geom fromto="0 0 0 0 0 0.3" size="0.026"/>
        <body pos="0 0 0.3" gravcomp="1">
          <joint name="elbow" range="0.1 2.6"/>
          <geom fromto="0 0 0 0 0 0.28" size="0.021"/>
          <body pos="0 0 0.28" gravcomp="1">
            <joint name="wrist" range="-0.5 2.2"/>
            <geom fromto="0 0 0 0 0 0.03" size="0.016"/>
            <body pos="0 0 0.04" gravcomp="1">
              <joint name="roll" axis="0 0 1" range="-2.8 2.8"/>
              <geom type="box" pos="0 0 0.01" size="0.015 0.065 0.01" rgba="0.2 0.2 0.22 1"/>
              <site name="tool" pos="0 0 0.1"/>
              <body pos="0 0 0.02" gravcomp="1">
                <joint name="gripper" class="finger"/>
                <geom class="finger" pos="0 0.004 0.04"/>
              </body>
              <body pos="0 0 0.02" gravcomp="1">
                <joint name="other_finger" class="finger" axis="0 -1 0"/>
                <geom class="finger" pos="0 -0.004 0.04"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="pan"/>
    <position joint="shoulder"/>
    <position joint="elbow"/>
    <position joint="wrist"/>
    <position joint="roll"/>
    <position joint="gripper" kp="6000" kv="20" forcerange="-40 40"/>
  </actuator>
  <equality>
    <joint joint1="other_finger" joint2="gripper"/>
  </equality>
  <keyframe>
    <key name="home" qpos="0 -0.2 1.6 1.6 0 0.05 0.05"/>
  </keyframe>
</mujoco>
