<mujoco model="cartpole">
  <option timestep="0.01" iterations="4" ls_iterations="4"/>
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="cart" pos="0 0 1">
      <joint name="rail" type="slide" axis="1 0 0" range="-2 2" damping="0.05"/>
      <geom type="box" size="0.15 0.1 0.05" mass="1"/>
      <body name="pole">
        <joint name="hinge" axis="0 1 0" damping="0.002"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.8" size="0.02" mass="0.15"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="rail" gear="12" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
