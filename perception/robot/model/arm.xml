<mujoco model="built-in arm">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="1" armature="0.02"/>
    <geom type="capsule" rgba="0.85 0.85 0.88 1" density="600"/>
    <position kp="150" kv="6" inheritrange="1" forcerange="-25 25"/>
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
            <joint name="wrist" range="-0.5 1.9"/>
            <geom fromto="0 0 0 0 0 0.09" size="0.013" rgba="0.2 0.2 0.22 1"/>
            <site name="tool" pos="0 0 0.103"/>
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
  </actuator>
  <keyframe>
    <key name="home" qpos="0 -0.45 1.7 1.2"/>
  </keyframe>
</mujoco>
