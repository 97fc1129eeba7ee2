<mujoco model="hopper">
  <option timestep="0.004" iterations="4" ls_iterations="4"/>
  <default>
    <joint axis="0 1 0" armature="0.4" damping="0.8"/>
    <geom type="capsule" contype="1" conaffinity="0" friction="1"/>
    <motor gear="150" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="30 30 0.1" contype="0" conaffinity="1"/>
    <body name="trunk" pos="0 0 1.15">
      <joint name="forward" type="slide" axis="1 0 0" armature="0" damping="0"/>
      <joint name="up" type="slide" axis="0 0 1" armature="0" damping="0"/>
      <joint name="pitch" armature="0" damping="0"/>
      <geom fromto="0 0 0.22 0 0 -0.2" size="0.055"/>
      <body name="thigh" pos="0 0 -0.2">
        <joint name="hip" range="-20 140"/>
        <geom fromto="0 0 0 0 0 -0.44" size="0.05"/>
        <body name="shin" pos="0 0 -0.44">
          <joint name="knee" range="-5 140"/>
          <geom fromto="0 0 0 0 0 -0.46" size="0.04"/>
          <body name="foot" pos="0 0 -0.46">
            <joint name="ankle" range="-40 40"/>
            <geom fromto="-0.1 0 0 0.22 0 0" size="0.05"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="hip"/>
    <motor joint="knee"/>
    <motor joint="ankle"/>
  </actuator>
</mujoco>
